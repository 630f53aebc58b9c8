// The inputs are x and the weight. See Note [Derivatives], and formula.h for the names.
#include "core/autograd.h"
#include "ops/cast/schema.h"
#include "ops/rms_norm/schema.h"

namespace precise {
namespace {

enum RmsNormOption { kRmsNormEps, kRmsNormOutDtype };

RmsNormFormula rms_norm_formula(const Call& call) {
  return {
      call.inputs[0], call.inputs[1], call.option<double>(kRmsNormEps),
      call.option<ScalarType>(kRmsNormOutDtype)};
}

Tensors rms_norm_vjp(const Call& call, const Tensor& grad, const std::vector<bool>& wanted) {
  return to_tensors(rms_norm_backward(
      grad, call.inputs[0], or_none(call.inputs[1]), call.option<double>(kRmsNormEps),
      to_mask<2>(wanted)));
}

Tensor rms_norm_jvp(const Call& call, const Tensors& tangents) {
  const RmsNormFormula f = rms_norm_formula(call);
  const Tensor sum = add_defined(
      tangents[0].defined() ? f.weighted(f.project(f.widen(tangents[0]))) : Tensor(),
      tangents[1].defined() ? f.normalised * f.widen(tangents[1]) : Tensor());
  return cast_if_needed(sum, call.option<ScalarType>(kRmsNormOutDtype));
}

// With u = g w, a = mean(h v) and b = mean(h u), the gradient of x changes along v by
// -r^2 (a u + b v + (mean(u v) - 3 a b) h).
Tensors rms_norm_hvp(
    const Call& call,
    const Tensor& grad,
    const Tensors& tangents,
    const std::vector<bool>& wanted) {
  const RmsNormFormula f = rms_norm_formula(call);
  const Tensor g = f.widen(grad);
  const Tensor v = f.widen(tangents[0]);
  Tensors terms(2);
  if (wanted[0] && v.defined()) {
    const Tensor& h = f.normalised;
    const Tensor u = f.weighted(g);
    const Tensor a = f.row_mean(h * v);
    const Tensor b = f.row_mean(h * u);
    terms[0] = (a * u + b * v + (f.row_mean(u * v) - 3 * a * b) * h) * -(f.scale * f.scale);
  }
  if (wanted[0] && tangents[1].defined()) {
    terms[0] = add_defined(terms[0], f.project(g * f.widen(tangents[1])));
  }
  if (wanted[1] && v.defined()) {
    terms[1] = g * f.project(v);
  }
  return sum_like_inputs(call, terms, wanted);
}

constexpr Derivatives kRmsNormDerivatives{
    "PreciseRmsNorm", rms_norm_vjp, rms_norm_jvp, rms_norm_hvp};

Tensor rms_norm_autograd(
    c10::DispatchKeySet keys,
    const Tensor& x,
    const OptionalTensor& weight,
    std::optional<double> eps,
    std::optional<ScalarType> out_dtype) {
  Tensor y = below_autograd(rms_norm_op(), keys, x, weight, eps, out_dtype);
  if (any_tracked(x, weight)) {
    const Call call{tensors(x, weight), encode(rms_norm_eps(x, eps), y.scalar_type())};
    record_call(kRmsNormDerivatives, call, {true, true}, y);
  }
  return y;
}

RmsNormGrads rms_norm_backward_autograd(
    c10::DispatchKeySet keys,
    const Tensor& grad,
    const Tensor& x,
    const OptionalTensor& weight,
    std::optional<double> eps,
    std::array<bool, 2> mask) {
  RmsNormGrads grads = below_autograd(rms_norm_backward_op(), keys, grad, x, weight, eps, mask);
  if (any_tracked(grad, x, weight)) {
    const Call call{tensors(x, weight), encode(rms_norm_eps(x, eps), grad.scalar_type())};
    record_backward_call(kRmsNormDerivatives, call, grad, to_tensors(grads));
  }
  return grads;
}

}  // namespace

TORCH_LIBRARY_IMPL(precise, Autograd, m) {
  m.impl("rms_norm", TORCH_FN(rms_norm_autograd));
  m.impl("rms_norm_backward", TORCH_FN(rms_norm_backward_autograd));
}

}  // namespace precise
