// Sums across the lanes of vectors.
#pragma once

#include "cpu/isa/vector.h"

namespace precise::cpu::PRECISE_ISA {

template <int kParity>
constexpr int pick_every_other_of_four(int lane, int lanes) {
  return lane / 4 * 4 + lane % 2 * 2 + kParity + lane % 4 / 2 * lanes;
}

// Within each group of four lanes, where shuffles are cheap: (a0 + a1, a2 + a3, b0 + b1, b2 + b3).
PRECISE_INLINE Floats add_neighbours(Floats a, Floats b) {
  return shuffle<pick_every_other_of_four<0>>(a, b) + shuffle<pick_every_other_of_four<1>>(a, b);
}

// Adds the sum of the lanes of `vectors[k]` to `totals[k]`, with two roundings to float at most.
template <class V>
PRECISE_INLINE void add_each_sum(const std::array<V, 4>& vectors, double* totals) {
  using Four = double __attribute__((vector_size(4 * sizeof(double))));
  Four sums;
  memcpy(&sums, totals, sizeof(sums));
  if constexpr (std::is_same_v<V, Floats>) {
    const V groups = add_neighbours(
        add_neighbours(vectors[0], vectors[1]), add_neighbours(vectors[2], vectors[3]));
    for (const Four& group : bits_as<std::array<Four, kLanes<float> / 4>>(to_doubles(groups))) {
      sums += group;
    }
  } else {
    for (int lane = 0; lane < kLanes<double>; ++lane) {
      sums += Four{vectors[0][lane], vectors[1][lane], vectors[2][lane], vectors[3][lane]};
    }
  }
  memcpy(totals, &sums, sizeof(sums));
}

}  // namespace precise::cpu::PRECISE_ISA
