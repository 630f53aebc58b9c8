// The inputs are x and the four parameters. See Note [Derivatives], and the table in formula.h.
#include "ops/srelu/schema.h"

#include "core/autograd.h"
#include "ops/cast/schema.h"

namespace precise {
namespace {

SreluFormula srelu_formula(const Tensors& z) {
  return SreluFormula(SreluInputs(z[0], z[1], z[2], z[3], z[4]));
}

Tensors srelu_vjp(const Call& call, const Tensor& grad, const std::vector<bool>& wanted) {
  const Tensors& z = call.inputs;
  return to_tensors(srelu_backward(
      grad, z[0], or_none(z[1]), or_none(z[2]), or_none(z[3]), or_none(z[4]), to_mask<5>(wanted)));
}

Tensor srelu_jvp(const Call& call, const Tensors& tangents) {
  const SreluFormula f = srelu_formula(call.inputs);
  Tensor sum = tangents[0].defined() ? tangents[0].to(f.x.scalar_type()) * f.slope() : Tensor();
  for (const auto& piece : f.pieces) {
    if (const Tensor& v = tangents[1 + piece.threshold_index]; v.defined()) {
      sum = add_defined(sum, piece.only((1 - piece.alpha) * f.widen(v)));
    }
    if (const Tensor& v = tangents[1 + piece.alpha_index]; v.defined()) {
      // Masked twice, so that an infinite factor stays in its piece in the next derivative too.
      sum = add_defined(sum, piece.only(piece.only(f.x - piece.threshold) * f.widen(v)));
    }
  }
  return cast_if_needed(sum, call.inputs[0].scalar_type());
}

// Within a piece, the only second derivatives are d2y/da dx = 1 and d2y/da dt = -1.
Tensors srelu_hvp(
    const Call& call,
    const Tensor& grad,
    const Tensors& tangents,
    const std::vector<bool>& wanted) {
  const SreluFormula f = srelu_formula(call.inputs);
  const Tensor g = grad.to(f.x.scalar_type());
  const auto widen = [&](const Tensor& v) { return v.defined() ? f.widen(v) : v; };
  Tensors terms(tangents.size());
  for (const auto& piece : f.pieces) {
    const int t = 1 + piece.threshold_index;
    const int a = 1 + piece.alpha_index;
    if (tangents[a].defined()) {
      const Tensor term = piece.only(g * widen(tangents[a]));
      terms[0] = add_defined(terms[0], term);
      terms[t] = -term;
    }
    const Tensor shift =
        add_defined(widen(tangents[0]), tangents[t].defined() ? -widen(tangents[t]) : Tensor());
    if (wanted[a] && shift.defined()) {
      terms[a] = piece.only(g * shift);
    }
  }
  return sum_like_inputs(call, terms, wanted);
}

constexpr Derivatives kSreluDerivatives{"PreciseSrelu", srelu_vjp, srelu_jvp, srelu_hvp};

Tensor srelu_autograd(
    c10::DispatchKeySet keys,
    const Tensor& x,
    const OptionalTensor& t_l,
    const OptionalTensor& t_r,
    const OptionalTensor& a_l,
    const OptionalTensor& a_r) {
  Tensor y = below_autograd(srelu_op(), keys, x, t_l, t_r, a_l, a_r);
  if (any_tracked(x, t_l, t_r, a_l, a_r)) {
    record_call(
        kSreluDerivatives, {tensors(x, t_l, t_r, a_l, a_r), {}}, std::vector<bool>(5, true), y);
  }
  return y;
}

SreluGrads srelu_backward_autograd(
    c10::DispatchKeySet keys,
    const Tensor& grad,
    const Tensor& x,
    const OptionalTensor& t_l,
    const OptionalTensor& t_r,
    const OptionalTensor& a_l,
    const OptionalTensor& a_r,
    SreluMask mask) {
  SreluGrads grads = below_autograd(srelu_backward_op(), keys, grad, x, t_l, t_r, a_l, a_r, mask);
  if (any_tracked(grad, x, t_l, t_r, a_l, a_r)) {
    record_backward_call(
        kSreluDerivatives, {tensors(x, t_l, t_r, a_l, a_r), {}}, grad, to_tensors(grads));
  }
  return grads;
}

}  // namespace

TORCH_LIBRARY_IMPL(precise, Autograd, m) {
  m.impl("srelu", TORCH_FN(srelu_autograd));
  m.impl("srelu_backward", TORCH_FN(srelu_backward_autograd));
}

}  // namespace precise
