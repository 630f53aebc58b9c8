// SReLU (Jin et al., arXiv:1512.07030). `V` is a float, a double, or a vector of either.
//
//   piece            y                     dy/dx   dy/dt     dy/da
//   x >= t_r         t_r + a_r (x - t_r)   a_r     1 - a_r   x - t_r
//   else x <= t_l    t_l + a_l (x - t_l)   a_l     1 - a_l   x - t_l
//   else, NaN too    x                     1       0         0
#pragma once

#include <array>

#include "kernel/dtype.h"

namespace precise {

enum SreluParameter { kThresholdL, kThresholdR, kAlphaL, kAlphaR, kSreluParameters };

template <class V>
using PerParameter = std::array<V, kSreluParameters>;

PRECISE_INLINE constexpr double srelu_default(int parameter) {
  return parameter == kThresholdL ? -0.8 : parameter == kThresholdR ? 0.8 : 0.1;
}

template <class V>
PRECISE_INLINE V srelu_value(V x, const PerParameter<V>& p) {
  const auto right = x >= p[kThresholdR];
  const auto left = x <= p[kThresholdL];
  const V threshold = right ? p[kThresholdR] : p[kThresholdL];
  const V alpha = right ? p[kAlphaR] : p[kAlphaL];
  return (right || left) ? threshold + alpha * (x - threshold) : x;
}

template <class V>
PRECISE_INLINE V srelu_slope(V x, const PerParameter<V>& p) {
  const V inner = x <= p[kThresholdL] ? p[kAlphaL] : V{} + 1;
  return x >= p[kThresholdR] ? p[kAlphaR] : inner;
}

// Note [Accuracy of the parameter gradients]
// They are promised to within 2e-6 of the sum of their terms' magnitudes, which is 33 float32
// roundings. A term takes two and the result one. Kernels therefore put at most this many terms
// into a float32 sum before they move it to a float64 one, whose error is negligible.
inline constexpr int kMaxNarrowTerms = 24;

// The term is selected, not multiplied by a mask, so that an infinity stays within its own piece.
template <class Mask, class V>
PRECISE_INLINE void add_where(Mask mask, V term, V& sum) {
  if constexpr (sizeof(V) == 64) {
    sum = mask ? sum + term : sum;  // one instruction in AVX-512
  } else {
    sum += mask ? term : V{};
  }
}

// Adds one element's terms to the sums from which srelu_parameter_grad makes gradients.
template <class V>
PRECISE_INLINE void srelu_accumulate(V grad, V x, const PerParameter<V>& p, PerParameter<V>& sums) {
  const auto right = x >= p[kThresholdR];
  const auto left = !right && x <= p[kThresholdL];
  const V moment = grad * (x - (right ? p[kThresholdR] : p[kThresholdL]));
  add_where(left, grad, sums[kThresholdL]);
  add_where(right, grad, sums[kThresholdR]);
  add_where(left, moment, sums[kAlphaL]);
  add_where(right, moment, sums[kAlphaR]);
}

// The slope on the same side as `parameter`.
PRECISE_INLINE constexpr int srelu_alpha_of(int parameter) {
  return kAlphaL + parameter % 2;
}

// A threshold's terms share the factor 1 - alpha, which is applied once, here. A piece that no
// element fell into has no gradient, even if its alpha is not finite.
PRECISE_INLINE double srelu_parameter_grad(int parameter, double sum, double alpha) {
  return parameter >= kAlphaL || sum == 0 ? sum : sum * (1 - alpha);
}

}  // namespace precise
