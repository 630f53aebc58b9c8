// Blocks of 16-bit numbers as their bits, in even-odd order. See Note [Codes].
#pragma once

#include "kernel/code.h"
#include "kernel/cpu/loop.h"

namespace precise::cpu::PRECISE_ISA {

template <class T>
using VectorCodes = Codes<T, Floats, Bits32, Ints>;

// Each number lies in the upper half of its lane, above zeros.
using UpperHalves = std::array<Bits32, 2>;

template <class Access>
PRECISE_INLINE UpperHalves load_upper_halves(Access access, const void* array, int64_t i) {
  return bits_as<UpperHalves>(
      access.template load<Order::kEvenOdd>(static_cast<const BFloat16*>(array) + i));
}

template <class Access>
PRECISE_INLINE void store_upper_halves(
    Access access, void* array, int64_t i, const UpperHalves& halves) {
  access.store_bits(static_cast<uint16_t*>(array) + i, halves[0] >> 16 | halves[1]);
}

// The indices, modulo 2^32, of vector `v` of the block that starts at `first`.
PRECISE_INLINE Bits32 even_odd_indices(int64_t first, int v) {
  Bits32 steps;
  for (int lane = 0; lane < kLanes<float>; ++lane) {
    steps[lane] = 2 * lane + v;
  }
  return steps + static_cast<uint32_t>(first);
}

}  // namespace precise::cpu::PRECISE_ISA
