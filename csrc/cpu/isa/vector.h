// The compiler's vector types at this instruction set's width. They have the usual arithmetic,
// comparison and ?: operators, so the formulas in math/ take them as they are.
#pragma once

#include "math/bits.h"

namespace precise::cpu::PRECISE_ISA {

using Floats = float __attribute__((vector_size(PRECISE_VECTOR_BYTES)));
using Doubles = double __attribute__((vector_size(PRECISE_VECTOR_BYTES)));
using Bits16 = uint16_t __attribute__((vector_size(PRECISE_VECTOR_BYTES)));
using Bits32 = uint32_t __attribute__((vector_size(PRECISE_VECTOR_BYTES)));
using Bits64 = uint64_t __attribute__((vector_size(PRECISE_VECTOR_BYTES)));

template <class W>
using Vector = std::conditional_t<std::is_same_v<W, float>, Floats, Doubles>;

template <class W>
inline constexpr int kLanes = PRECISE_VECTOR_BYTES / sizeof(W);

template <class V>
PRECISE_INLINE V load_unaligned(const void* from) {
  V value;
  memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
PRECISE_INLINE void store_unaligned(void* to, V value) {
  memcpy(to, &value, sizeof(V));
}

}  // namespace precise::cpu::PRECISE_ISA
