#pragma once

#include "core/checks.h"
#include "ops/srelu/formula.h"

namespace precise {

// The gradients of x and of the four parameters; undefined where `output_mask` is false.
using SreluGrads = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;
using SreluGradArray = std::array<Tensor, 5>;
using SreluMask = std::array<bool, 5>;

SreluGrads srelu_backward(
    const Tensor& grad_output,
    const Tensor& x,
    const OptionalTensor& threshold_l,
    const OptionalTensor& threshold_r,
    const OptionalTensor& alpha_l,
    const OptionalTensor& alpha_r,
    SreluMask output_mask);

const c10::TypedOperatorHandle<decltype(srelu)>& srelu_op();
const c10::TypedOperatorHandle<decltype(srelu_backward)>& srelu_backward_op();

// A call's tensors. An omitted parameter is undefined.
struct SreluInputs {
  template <class... Parameters>
  explicit SreluInputs(Tensor x, const Parameters&... parameters)
      : x(std::move(x)), parameters{or_undefined(parameters)...} {}

  Tensor x;
  PerParameter<Tensor> parameters;
};

// These check the arguments and allocate the results.
Tensor srelu_output(const SreluInputs& inputs);
SreluGradArray srelu_backward_outputs(
    const Tensor& grad_output, const SreluInputs& inputs, SreluMask output_mask);

// These give a kernel that takes SreluInputs the signature of its schema.
template <class Kernel>
auto srelu_kernel(Kernel kernel) {
  return [kernel](
             const Tensor& x, const OptionalTensor& t_l, const OptionalTensor& t_r,
             const OptionalTensor& a_l, const OptionalTensor& a_r) -> Tensor {
    return kernel(SreluInputs(x, t_l, t_r, a_l, a_r));
  };
}

template <class Kernel>
auto srelu_backward_kernel(Kernel kernel) {
  return [kernel](
             const Tensor& grad_output, const Tensor& x, const OptionalTensor& t_l,
             const OptionalTensor& t_r, const OptionalTensor& a_l, const OptionalTensor& a_r,
             SreluMask output_mask) -> SreluGrads {
    return std::tuple_cat(kernel(grad_output, SreluInputs(x, t_l, t_r, a_l, a_r), output_mask));
  };
}

// The formula in differentiable ATen ops, for other devices and for higher derivatives.
struct SreluFormula {
  struct Piece {
    int threshold_index;
    int alpha_index;
    Tensor contains;
    Tensor threshold;
    Tensor alpha;

    // `values` within the piece, and zero elsewhere.
    Tensor only(const Tensor& values) const;
  };

  explicit SreluFormula(const SreluInputs& inputs);

  // A parameter, or a tangent of one, in the arithmetic's dtype and fit to broadcast to x.
  Tensor widen(const Tensor& parameter) const;
  Tensor slope() const;

  Tensor x;                     // in the arithmetic's dtype
  std::array<Piece, 2> pieces;  // left, right
};

}  // namespace precise
