// Rounding to 16 bits, up or down with the odds that leave no bias. See Note [Codes].
#pragma once

#include "kernel/code.h"
#include "kernel/noise.h"

namespace precise {

// A float64 goes to float32 by rounding to odd, so that it never lands on a 16-bit number that it
// was not.
template <class T>
PRECISE_INLINE float before_stochastic_round(T x) {
  const float nearest = static_cast<float>(x);
  if constexpr (std::is_same_v<T, double>) {
    const bool overshoots = x < 0 ? nearest < x : nearest > x;
    return bits_as<float>((bits_as<uint32_t>(nearest) - overshoots) | (nearest != x));
  } else {
    return nearest;
  }
}

template <class Codes, class F, class U>
PRECISE_INLINE U stochastic_round_bits(F x, NoiseKey key, U index) {
  return Codes::round(x, key.at(index) >> 16);
}

}  // namespace precise
