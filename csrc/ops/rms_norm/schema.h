#pragma once

#include "core/checks.h"

namespace precise {

// The gradients of x and of the weight; undefined where `output_mask` is false.
using RmsNormGrads = std::tuple<Tensor, Tensor>;

RmsNormGrads rms_norm_backward(
    const Tensor& grad_output,
    const Tensor& x,
    const OptionalTensor& weight,
    std::optional<double> eps,
    std::array<bool, 2> output_mask);

const c10::TypedOperatorHandle<decltype(rms_norm)>& rms_norm_op();
const c10::TypedOperatorHandle<decltype(rms_norm_backward)>& rms_norm_backward_op();

// These check the arguments and allocate the results. They are also the Meta kernels.
decltype(rms_norm) rms_norm_output;
decltype(rms_norm_backward) rms_norm_backward_outputs;

// `eps`, or else what F.rms_norm takes for this x.
double rms_norm_eps(const Tensor& x, std::optional<double> eps);

// The dtype of the arithmetic. `weight` may be undefined.
ScalarType rms_norm_dtype(const Tensor& x, const Tensor& weight, ScalarType out_dtype);

// Pieces of the formula in differentiable ATen ops, which do not round.
struct RmsNormFormula {
  RmsNormFormula(const Tensor& x, const Tensor& weight, double eps, ScalarType out_dtype);

  Tensor widen(const Tensor& tensor) const;
  Tensor weighted(const Tensor& values) const;
  Tensor row_mean(const Tensor& values) const;
  // The derivative of `normalised` along `direction`. Its Jacobian is symmetric.
  Tensor project(const Tensor& direction) const;

  ScalarType dtype;  // of the arithmetic
  Tensor weight;     // may be undefined
  Tensor scale;
  Tensor normalised;
};

}  // namespace precise
