#pragma once

#include "core/checks.h"

namespace precise {

// The gradients of x, weight and bias; undefined where `output_mask` is false.
using LinearGrads = std::tuple<Tensor, Tensor, Tensor>;

// `x` is needed only for the weight's gradient. `bias_dtype` is absent if the bias was.
LinearGrads linear_backward(
    const Tensor& grad_output,
    const OptionalTensor& x,
    const Tensor& weight,
    ScalarType x_dtype,
    std::optional<ScalarType> bias_dtype,
    std::array<bool, 3> output_mask);

const c10::TypedOperatorHandle<decltype(linear)>& linear_op();
const c10::TypedOperatorHandle<decltype(linear_backward)>& linear_backward_op();

// These check the arguments and allocate the results. They are also the Meta kernels.
decltype(linear) linear_output;
decltype(linear_backward) linear_backward_outputs;

// The dtype of the arithmetic, the same in every derivative.
ScalarType linear_dtype(
    ScalarType x, const Tensor& weight, std::optional<ScalarType> bias, ScalarType out);

// `tensor` in `dtype`, with its leading dimensions merged into one.
Tensor as_matrix(const Tensor& tensor, ScalarType dtype);

}  // namespace precise
