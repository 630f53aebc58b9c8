// The functions of kernel/cpu/isa/baseline.h in AVX2, F16C and FMA.
#pragma once

#include "kernel/cpu/isa/prelude.h"

#define PRECISE_ISA avx2
#define PRECISE_VECTOR_BYTES 32
PRECISE_TARGET("avx2,f16c,fma")

#include "kernel/cpu/isa/vector.h"

namespace precise::cpu::avx2 {

inline constexpr int kVectorRegisters = 16;

PRECISE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return _mm256_fmadd_ps(a, b, sum);
}

PRECISE_INLINE Floats square_root(Floats v) {
  return _mm256_sqrt_ps(v);
}

PRECISE_INLINE Floats load_halves(const Half* from) {
  return _mm256_cvtph_ps(load_unaligned<__m128i>(from));
}

PRECISE_INLINE void store_halves(Half* to, Floats values) {
  store_unaligned(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

PRECISE_INLINE Bits32 load_zero_extended(const void* from) {
  return bits_as<Bits32>(_mm256_cvtepu16_epi32(load_unaligned<__m128i>(from)));
}

PRECISE_INLINE void store_past_cache(void* to, Bits32 bits) {
  _mm256_stream_si256(static_cast<__m256i*>(to), bits_as<__m256i>(bits));
}

PRECISE_INLINE Bits16 unordered(Floats a, Floats b) {
  return bits_as<Bits16>(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
}

PRECISE_INLINE Bits16 unalternate(Bits16 values) {
  const __m256i by_128_bit_lane = _mm256_shuffle_epi8(
      bits_as<__m256i>(values), _mm256_broadcastsi128_si256(_mm_setr_epi8(
                                    0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)));
  return bits_as<Bits16>(_mm256_permute4x64_epi64(by_128_bit_lane, _MM_SHUFFLE(3, 1, 2, 0)));
}

PRECISE_INLINE bool any_lane(Bits16 mask) {
  return _mm256_movemask_epi8(bits_as<__m256i>(mask)) != 0;
}

PRECISE_INLINE std::array<Doubles, 2> to_doubles(Floats v) {
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))};
}

PRECISE_INLINE Floats to_floats(Doubles first, Doubles second) {
  return _mm256_set_m128(_mm256_cvtpd_ps(second), _mm256_cvtpd_ps(first));
}

}  // namespace precise::cpu::avx2
