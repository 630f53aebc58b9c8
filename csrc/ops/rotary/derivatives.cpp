// The inputs are x, cos and sin. The op is linear in x, and in the two tables together.
// See Note [Derivatives].
#include "ops/rotary/schema.h"

#include <ATen/ops/zeros_like.h>

#include "core/autograd.h"
#include "ops/cast/schema.h"

namespace precise {
namespace {

enum RotaryOption { kRotaryInterleaved, kRotaryXDtype, kRotaryOutDtype };

RotaryFormula rotary_formula(const Call& call) {
  const Tensor& cos = call.inputs[1];
  return {
      cos.sym_size(-1), call.option<bool>(kRotaryInterleaved),
      arithmetic_dtype(
          {cos.scalar_type(), call.inputs[2].scalar_type(), call.option<ScalarType>(kRotaryXDtype),
           call.option<ScalarType>(kRotaryOutDtype)})};
}

// The derivative of turning `x` by the tables, or back, along the tables' tangents.
Tensor turn_by_tangents(const Call& call, const Tensor& x, const Tensors& tangents, bool inverse) {
  const auto or_zeros = [&](int i) {
    return tangents[i].defined() ? tangents[i] : at::zeros_like(call.inputs[i]);
  };
  return rotary_formula(call).turn(
      x, or_zeros(1), inverse ? -or_zeros(2) : or_zeros(2), at::zeros_like(x));
}

Tensors rotary_vjp(const Call& call, const Tensor& grad, const std::vector<bool>& wanted) {
  return to_tensors(rotary_backward(
      grad, wanted[1] || wanted[2] ? or_none(call.inputs[0]) : std::nullopt, call.inputs[1],
      call.inputs[2], call.option<bool>(kRotaryInterleaved), call.option<ScalarType>(kRotaryXDtype),
      to_mask<3>(wanted)));
}

Tensor rotary_jvp(const Call& call, const Tensors& tangents) {
  const RotaryFormula f = rotary_formula(call);
  const auto out_dtype = call.option<ScalarType>(kRotaryOutDtype);
  const auto along_x = [&](ScalarType dtype) {
    return rotary(tangents[0], call.inputs[1], call.inputs[2], f.interleaved, dtype);
  };
  if (!tangents[1].defined() && !tangents[2].defined()) {
    return along_x(out_dtype);
  }
  const Tensor along_tables = turn_by_tangents(call, call.inputs[0], tangents, /*inverse=*/false);
  return cast_if_needed(
      tangents[0].defined() ? along_x(f.dtype) + along_tables : along_tables, out_dtype);
}

Tensors rotary_hvp(
    const Call& call,
    const Tensor& grad,
    const Tensors& tangents,
    const std::vector<bool>& wanted) {
  Tensors terms(3);
  if (tangents[0].defined() && (wanted[1] || wanted[2])) {
    const Pair<Tensor> of_tables = rotary_formula(call).table_terms(grad, tangents[0]);
    terms = {Tensor(), of_tables.a, of_tables.b};
  }
  Tensors results = sum_like_inputs(call, terms, wanted);
  if (wanted[0] && (tangents[1].defined() || tangents[2].defined())) {
    results[0] = cast_if_needed(
        turn_by_tangents(call, grad, tangents, /*inverse=*/true),
        call.option<ScalarType>(kRotaryXDtype));
  }
  return results;
}

constexpr Derivatives kRotaryDerivatives{"PreciseRotary", rotary_vjp, rotary_jvp, rotary_hvp};

Tensor rotary_autograd(
    c10::DispatchKeySet keys,
    const Tensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool interleaved,
    std::optional<ScalarType> out_dtype) {
  Tensor y = below_autograd(rotary_op(), keys, x, cos, sin, interleaved, out_dtype);
  if (any_tracked(x, cos, sin)) {
    const Call call{{x, cos, sin}, encode(interleaved, x.scalar_type(), y.scalar_type())};
    record_call(
        kRotaryDerivatives, call, {cos.requires_grad() || sin.requires_grad(), true, true}, y);
  }
  return y;
}

RotaryGrads rotary_backward_autograd(
    c10::DispatchKeySet keys,
    const Tensor& grad,
    const OptionalTensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool interleaved,
    ScalarType x_dtype,
    std::array<bool, 3> mask) {
  RotaryGrads grads =
      below_autograd(rotary_backward_op(), keys, grad, x, cos, sin, interleaved, x_dtype, mask);
  if (any_tracked(grad, x, cos, sin)) {
    const Call call{tensors(x, cos, sin), encode(interleaved, x_dtype, grad.scalar_type())};
    record_backward_call(kRotaryDerivatives, call, grad, to_tensors(grads));
  }
  return grads;
}

}  // namespace

TORCH_LIBRARY_IMPL(precise, Autograd, m) {
  m.impl("rotary", TORCH_FN(rotary_autograd));
  m.impl("rotary_backward", TORCH_FN(rotary_backward_autograd));
}

}  // namespace precise
