// What every processor of its architecture has: SSE2 on x86-64, NEON on Arm.
//
// An instruction set supplies the functions below, for which compilers do not reliably find the
// right instructions.
#pragma once

#include "kernel/cpu/isa/prelude.h"

#define PRECISE_ISA baseline
#define PRECISE_VECTOR_BYTES 16

#include "kernel/cpu/isa/vector.h"

namespace precise::cpu::baseline {

#ifdef __aarch64__
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorRegisters = 16;
#endif

// Fused where the processor can, so only for sums, whose bits may differ between instruction sets.
PRECISE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#ifdef __aarch64__
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

PRECISE_INLINE Floats square_root(Floats v) {
#if defined(__aarch64__)
  return vsqrtq_f32(v);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(v);
#else
  return Floats{std::sqrt(v[0]), std::sqrt(v[1]), std::sqrt(v[2]), std::sqrt(v[3])};
#endif
}

// Elsewhere than on Arm these two take a long run of scalar code, which is not worth repeating.
#ifdef __aarch64__
#define PRECISE_HALF_CONVERSION PRECISE_INLINE
#else
#define PRECISE_HALF_CONVERSION inline __attribute__((noinline))
#endif

PRECISE_HALF_CONVERSION Floats load_halves(const Half* from) {
#ifdef __aarch64__
  return vcvt_f32_f16(load_unaligned<float16x4_t>(from));
#else
  return Floats{from[0], from[1], from[2], from[3]};
#endif
}

PRECISE_HALF_CONVERSION void store_halves(Half* to, Floats values) {
#ifdef __aarch64__
  store_unaligned(to, vcvt_f16_f32(values));
#else
  for (int i = 0; i < kLanes<float>; ++i) {
    to[i] = Half(values[i]);
  }
#endif
}

PRECISE_INLINE Bits32 load_zero_extended(const void* from) {
  using Narrow = uint16_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load_unaligned<Narrow>(from), Bits32);
}

// To an aligned address. See Note [Storing past the cache].
PRECISE_INLINE void store_past_cache(void* to, Bits32 bits) {
#ifdef __x86_64__
  _mm_stream_si128(static_cast<__m128i*>(to), bits_as<__m128i>(bits));
#else
  store_unaligned(to, bits);
#endif
}

// All ones in the lanes where either is NaN.
PRECISE_INLINE Bits16 unordered(Floats a, Floats b) {
  return bits_as<Bits16>((a != a) | (b != b));
}

// (a0 b0 a1 b1) -> (a0 a1 b0 b1)
PRECISE_INLINE Bits16 unalternate(Bits16 v) {
  return Bits16{v[0], v[2], v[4], v[6], v[1], v[3], v[5], v[7]};
}

PRECISE_INLINE bool any_lane(Bits16 mask) {
  const Bits64 words = bits_as<Bits64>(mask);
  return (words[0] | words[1]) != 0;
}

PRECISE_INLINE std::array<Doubles, 2> to_doubles(Floats v) {
  return {Doubles{v[0], v[1]}, Doubles{v[2], v[3]}};
}

PRECISE_INLINE Floats to_floats(Doubles first, Doubles second) {
  using Wide = double __attribute__((vector_size(32)));
  return __builtin_convertvector((Wide{first[0], first[1], second[0], second[1]}), Floats);
}

}  // namespace precise::cpu::baseline
