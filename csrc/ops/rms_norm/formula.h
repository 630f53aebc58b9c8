// RMS normalisation (Zhang and Sennrich, arXiv:1910.07467). `V` is a scalar or a vector.
//
//   r = 1 / sqrt(mean(x^2) + eps)    h = x r    y = h w
//   dx = r (g w - h mean(g w h))     dw = sum over rows of g h
#pragma once

#include <cmath>

#include "kernel/dtype.h"

namespace precise {

// What is the same for all elements of a row.
template <class W>
struct RmsNormRow {
  W scale;  // r
  W along;  // mean(g w h); backward only

  // From the row's sums of x^2 and of g w x.
  PRECISE_INLINE static RmsNormRow of(double squares, double products, int64_t size, double eps) {
    const double scale = 1 / std::sqrt(squares / size + eps);
    return {static_cast<W>(scale), static_cast<W>(products / size * scale)};
  }

  template <class V>
  PRECISE_INLINE V value(V x, V weight) const {
    return x * scale * weight;
  }

  template <class V>
  PRECISE_INLINE V input_grad(V grad, V x, V weight) const {
    return (grad * weight - x * scale * along) * scale;
  }

  template <class V>
  PRECISE_INLINE V weight_term(V grad, V x) const {
    return grad * (x * scale);
  }
};

}  // namespace precise
