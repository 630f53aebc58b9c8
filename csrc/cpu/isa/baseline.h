// What every processor of its architecture has: SSE2 on x86-64, NEON on Arm.
//
// An instruction set supplies the conversions below, for which compilers do not reliably find the
// right instructions.
#pragma once

#include "cpu/isa/prelude.h"

#define PRECISE_ISA baseline
#define PRECISE_VECTOR_BYTES 16

#include "cpu/isa/vector.h"

namespace precise::cpu::baseline {

PRECISE_INLINE Floats load_halves(const Half* from) {
#ifdef __aarch64__
  return vcvt_f32_f16(load_unaligned<float16x4_t>(from));
#else
  return Floats{from[0], from[1], from[2], from[3]};
#endif
}

PRECISE_INLINE void store_halves(Half* to, Floats values) {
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

// The upper 16 bits of each lane of `first`, then of `second`.
PRECISE_INLINE Bits16 upper_halves(Bits32 first, Bits32 second) {
  using Wide = uint32_t __attribute__((vector_size(32)));
  const Wide both{first[0],  first[1],  first[2],  first[3],
                  second[0], second[1], second[2], second[3]};
  return __builtin_convertvector(both >> 16, Bits16);
}

PRECISE_INLINE std::array<Doubles, 2> to_doubles(Floats v) {
  return {Doubles{v[0], v[1]}, Doubles{v[2], v[3]}};
}

PRECISE_INLINE Floats to_floats(Doubles first, Doubles second) {
  using Wide = double __attribute__((vector_size(32)));
  return __builtin_convertvector((Wide{first[0], first[1], second[0], second[1]}), Floats);
}

}  // namespace precise::cpu::baseline
