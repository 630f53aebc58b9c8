#pragma once

#include "core/checks.h"
#include "ops/rotary/formula.h"

namespace precise {

// The gradients of x, cos and sin; undefined where `output_mask` is false.
using RotaryGrads = std::tuple<Tensor, Tensor, Tensor>;

// `x` is needed only for the tables' gradients.
RotaryGrads rotary_backward(
    const Tensor& grad_output,
    const OptionalTensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool interleaved,
    ScalarType x_dtype,
    std::array<bool, 3> output_mask);

const c10::TypedOperatorHandle<decltype(rotary)>& rotary_op();
const c10::TypedOperatorHandle<decltype(rotary_backward)>& rotary_backward_op();

// These check the arguments and allocate the results. They are also the Meta kernels.
decltype(rotary) rotary_output;
decltype(rotary_backward) rotary_backward_outputs;

// The op in ATen ops, for other devices.
decltype(rotary) rotary_composite;
decltype(rotary_backward) rotary_backward_composite;

// Pieces of the formula in differentiable ATen ops, which do not round.
struct RotaryFormula {
  c10::SymInt pairs;
  bool interleaved;
  ScalarType dtype;  // of the arithmetic

  Pair<Tensor> split(const Tensor& x) const;
  // The features past the rotated ones come from `rest`.
  Tensor join(const Pair<Tensor>& turned, const Tensor& rest) const;
  Tensor turn(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& rest) const;
  // The terms of the tables' gradients, not yet summed.
  Pair<Tensor> table_terms(const Tensor& grad, const Tensor& x) const;
};

}  // namespace precise
