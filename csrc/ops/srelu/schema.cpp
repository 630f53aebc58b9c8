#include "ops/srelu/schema.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "core/autocast.h"
#include "core/library.h"

namespace precise {

const c10::TypedOperatorHandle<decltype(srelu)>& srelu_op() {
  static const auto op = find_op<decltype(srelu)>("precise::srelu");
  return op;
}

const c10::TypedOperatorHandle<decltype(srelu_backward)>& srelu_backward_op() {
  static const auto op = find_op<decltype(srelu_backward)>("precise::srelu_backward");
  return op;
}

Tensor srelu(
    const Tensor& x,
    const OptionalTensor& threshold_l,
    const OptionalTensor& threshold_r,
    const OptionalTensor& alpha_l,
    const OptionalTensor& alpha_r) {
  return srelu_op().call(x, threshold_l, threshold_r, alpha_l, alpha_r);
}

SreluGrads srelu_backward(
    const Tensor& grad_output,
    const Tensor& x,
    const OptionalTensor& threshold_l,
    const OptionalTensor& threshold_r,
    const OptionalTensor& alpha_l,
    const OptionalTensor& alpha_r,
    SreluMask output_mask) {
  return srelu_backward_op().call(
      grad_output, x, threshold_l, threshold_r, alpha_l, alpha_r, output_mask);
}

namespace {

constexpr PerParameter<const char*> kSreluNames{"threshold_l", "threshold_r", "alpha_l", "alpha_r"};

bool has_one_element(const Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(1));
}

// The usual mistake is (C,) for an NCHW tensor, as PReLU would take it.
std::string srelu_shape_hint(const Tensor& x, const Tensor& parameter) {
  if (parameter.dim() == 1 && x.dim() > 2 &&
      TORCH_GUARD_OR_FALSE(parameter.sym_size(0).sym_eq(x.sym_size(1)))) {
    std::vector<c10::SymInt> per_channel(x.dim() - 1, 1);
    per_channel[0] = x.sym_size(1);
    return c10::str("For one value per channel, use shape ", describe(per_channel), ".");
  }
  return "Use one element, or x's last sizes with any of them replaced by 1.";
}

Checker check_srelu(const char* op, const SreluInputs& inputs) {
  const Checker check(op, "x", inputs.x);
  for (int k = 0; k < kSreluParameters; ++k) {
    const Tensor& parameter = inputs.parameters[k];
    if (!parameter.defined()) {
      continue;
    }
    check.tensor_or_cpu_scalar(kSreluNames[k], parameter);
    if (!has_one_element(parameter) &&
        !broadcasts_to(parameter.sym_sizes(), inputs.x.sym_sizes())) {
      check.fail(
          kSreluNames[k], " has shape ", describe(parameter.sym_sizes()),
          ", which does not broadcast to x's shape ", describe(inputs.x.sym_sizes()), ". ",
          srelu_shape_hint(inputs.x, parameter));
    }
  }
  return check;
}

Tensor srelu_composite(const SreluInputs& inputs) {
  Tensor out = srelu_output(inputs);
  const SreluFormula formula(inputs);
  Tensor y = formula.x;
  for (const auto& piece : formula.pieces) {
    y = at::where(piece.contains, piece.threshold + piece.alpha * (formula.x - piece.threshold), y);
  }
  return out.copy_(y);
}

SreluGradArray srelu_backward_composite(
    const Tensor& grad_output, const SreluInputs& inputs, SreluMask output_mask) {
  SreluGradArray grads = srelu_backward_outputs(grad_output, inputs, output_mask);
  const SreluFormula formula(inputs);
  const Tensor grad = grad_output.to(formula.x.scalar_type());
  if (output_mask[0]) {
    grads[0].copy_(grad * formula.slope());
  }
  for (const auto& piece : formula.pieces) {
    for (const int k : {piece.threshold_index, piece.alpha_index}) {
      if (const Tensor& out = grads[1 + k]; out.defined()) {
        const Tensor partial =
            k == piece.alpha_index ? formula.x - piece.threshold : 1 - piece.alpha;
        sum_into(out, piece.only(grad * partial));
      }
    }
  }
  return grads;
}

// As for PReLU, x takes the region's dtype. The kernels read parameters of any dtype, so those are
// left alone. The cast bypasses autocast's weight cache, whose copies go stale after an optimizer
// step and carry no gradient if first made under no_grad.
Tensor srelu_autocast(c10::DeviceType device, const SreluInputs& inputs) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto& [x, p] = inputs;
  const ScalarType dtype = at::autocast::get_autocast_dtype(device);
  // A freed x goes on as it is, to be refused.
  const bool casts =
      at::autocast::is_eligible(x, device) && x.scalar_type() != dtype && fits_its_storage(x);
  return srelu(casts ? x.to(dtype) : x, or_none(p[0]), or_none(p[1]), or_none(p[2]), or_none(p[3]));
}

}  // namespace

Tensor srelu_output(const SreluInputs& inputs) {
  check_srelu("precise::srelu", inputs);
  return at::empty_like(inputs.x);
}

SreluGradArray srelu_backward_outputs(
    const Tensor& grad_output, const SreluInputs& inputs, SreluMask output_mask) {
  const Checker check = check_srelu("precise::srelu_backward", inputs);
  check.tensor("grad_output", grad_output);
  check.shape("grad_output", grad_output, inputs.x.sym_sizes());
  if (grad_output.scalar_type() != inputs.x.scalar_type()) {
    check.fail(
        "grad_output must be ", describe(inputs.x.scalar_type()), " like x, but got ",
        describe(grad_output.scalar_type()));
  }
  SreluGradArray grads;
  if (output_mask[0]) {
    grads[0] = at::empty_like(inputs.x);
  }
  for (int k = 0; k < kSreluParameters; ++k) {
    if (output_mask[1 + k]) {
      check.tensor_or_cpu_scalar(kSreluNames[k], inputs.parameters[k]);
      // Also for a CPU scalar: fake tensors put all results on one device, and autograd moves it.
      const Tensor& parameter = inputs.parameters[k];
      grads[1 + k] = at::empty_like(parameter, parameter.options().device(inputs.x.device()));
    }
  }
  return grads;
}

SreluFormula::SreluFormula(const SreluInputs& inputs)
    : x(inputs.x.to(arithmetic_dtype({inputs.x.scalar_type()}))) {
  PerParameter<Tensor> p;
  for (int k = 0; k < kSreluParameters; ++k) {
    const Tensor& given = inputs.parameters[k];
    p[k] = given.defined() ? widen(given) : at::scalar_tensor(srelu_default(k), x.options());
  }
  const Tensor right = x >= p[kThresholdR];
  const Tensor left = (x <= p[kThresholdL]).logical_and(right.logical_not());
  pieces = {
      Piece{kThresholdL, kAlphaL, left, p[kThresholdL], p[kAlphaL]},
      Piece{kThresholdR, kAlphaR, right, p[kThresholdR], p[kAlphaR]}};
}

Tensor SreluFormula::Piece::only(const Tensor& values) const {
  return at::where(contains, values, 0);
}

Tensor SreluFormula::widen(const Tensor& parameter) const {
  return (has_one_element(parameter) ? parameter.reshape({}) : parameter).to(x.options());
}

Tensor SreluFormula::slope() const {
  const auto& [left, right] = pieces;
  return at::where(right.contains, right.alpha, at::where(left.contains, left.alpha, 1));
}

TORCH_LIBRARY_FRAGMENT(precise, m) {
  define_op(
      m,
      "srelu(Tensor x, Tensor? threshold_l=None, Tensor? threshold_r=None, Tensor? alpha_l=None, "
      "Tensor? alpha_r=None) -> Tensor");
  define_op(
      m,
      "srelu_backward(Tensor grad_output, Tensor x, Tensor? threshold_l, Tensor? threshold_r, "
      "Tensor? alpha_l, Tensor? alpha_r, bool[5] output_mask) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  for_each_autocast_key([&](c10::DeviceType device, c10::DispatchKey key) {
    const auto kernel = [device](const SreluInputs& inputs) {
      return srelu_autocast(device, inputs);
    };
    m.impl("srelu", torch::dispatch(key, srelu_kernel(kernel)));
  });
  register_without_autocast(m, "srelu_backward");
}

TORCH_LIBRARY_IMPL(precise, Meta, m) {
  m.impl("srelu", srelu_kernel(srelu_output));
  m.impl("srelu_backward", srelu_backward_kernel(srelu_backward_outputs));
}

TORCH_LIBRARY_IMPL(precise, CompositeExplicitAutograd, m) {
  m.impl("srelu", srelu_kernel(srelu_composite));
  m.impl("srelu_backward", srelu_backward_kernel(srelu_backward_composite));
}

}  // namespace precise
