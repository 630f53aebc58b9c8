// Counter-based noise: a function of a key and an index, so that no bit depends on which thread
// draws it, and nothing has to be saved to draw it again.
#pragma once

#include "kernel/dtype.h"

namespace precise {

// The constants are those of Chris Wellons's lowbias32. `U` is uint32_t, or a vector of them.
template <class U>
PRECISE_INLINE U mix(U h) {
  h = (h ^ (h >> 16)) * 0x7feb352du;
  h = (h ^ (h >> 15)) * 0x846ca68bu;
  return h ^ (h >> 16);
}

struct NoiseKey {
  static constexpr uint32_t kGoldenRatio = 0x9e3779b9u;

  uint32_t value = kGoldenRatio;

  PRECISE_INLINE NoiseKey with(int64_t word) const {
    const auto bits = static_cast<uint64_t>(word);
    const uint32_t low = mix(value ^ static_cast<uint32_t>(bits)) + kGoldenRatio;
    return {mix(low ^ static_cast<uint32_t>(bits >> 32)) + kGoldenRatio};
  }

  // Indices count modulo 2^32.
  template <class U>
  PRECISE_INLINE U at(U index) const {
    return mix<U>(index + value);
  }
};

}  // namespace precise
