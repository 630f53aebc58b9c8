// Optional tensors, dtypes and sums, as the definitions of all ops use them.
#pragma once

// GCC 12 sees an overflow that cannot happen where torch boxes a std::array<bool, N>.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#endif
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#pragma GCC diagnostic pop

#include <array>
#include <initializer_list>
#include <optional>
#include <tuple>

#include "precise.h"

namespace precise {

using at::ScalarType;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// An optional argument can be absent in two ways: as nullopt, or as an undefined tensor.
inline const Tensor& or_undefined(const OptionalTensor& tensor) {
  static const Tensor undefined;
  return tensor ? *tensor : undefined;
}

inline const Tensor& or_undefined(const Tensor& tensor) {
  return tensor;
}

inline OptionalTensor or_none(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline std::optional<ScalarType> dtype_if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor.scalar_type()) : std::nullopt;
}

// float64 if any of `dtypes` is, else float32.
ScalarType arithmetic_dtype(std::initializer_list<ScalarType> dtypes);

// Which of `sizes` lines up with dimension `dim` of a shape of rank `rank`, or else 1.
c10::SymInt broadcast_size(c10::SymIntArrayRef sizes, int64_t dim, int64_t rank);

// at::sum_to, but pairwise and in an order that the shape alone fixes: ATen's sums give other bits
// with another number of threads. `shape` may also have extra leading ones. Differentiable.
Tensor ordered_sum_to(Tensor tensor, c10::SymIntArrayRef shape);

// Sums wide `terms` to the shape of `like` and rounds them once to its dtype. Differentiable.
// Undefined if either argument is.
Tensor sum_like(const Tensor& like, const Tensor& terms);

// Writes that sum to `out`, unless `out` is undefined.
void sum_into(const Tensor& out, const Tensor& terms);

// a + b, where an undefined tensor is zero.
Tensor add_defined(const Tensor& a, const Tensor& b);

}  // namespace precise
