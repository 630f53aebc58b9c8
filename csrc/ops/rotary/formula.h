// Rotary embedding: (a, b) -> (a cos - b sin, a sin + b cos). `V` is a scalar or a vector.
// The gradient of the input is the same rotation with sin negated.
#pragma once

#include "kernel/dtype.h"

namespace precise {

template <class V>
struct Pair {
  V a;
  V b;
};

template <class V>
PRECISE_INLINE Pair<V> rotate(Pair<V> x, V cos, V sin) {
  return {x.a * cos - x.b * sin, x.a * sin + x.b * cos};
}

// One pair's terms of the gradients of cos and of sin.
template <class V>
PRECISE_INLINE Pair<V> rotary_table_terms(Pair<V> grad, Pair<V> x) {
  return {grad.a * x.a + grad.b * x.b, grad.b * x.a - grad.a * x.b};
}

// The features that make up pair `i`.
PRECISE_INLINE Pair<int64_t> rotary_features(int64_t i, int64_t pairs, bool interleaved) {
  return interleaved ? Pair<int64_t>{2 * i, 2 * i + 1} : Pair<int64_t>{i, i + pairs};
}

}  // namespace precise
