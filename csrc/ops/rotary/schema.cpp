#include "ops/rotary/schema.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>

#include "core/autocast.h"
#include "core/library.h"
#include "ops/cast/schema.h"

namespace precise {

const c10::TypedOperatorHandle<decltype(rotary)>& rotary_op() {
  static const auto op = find_op<decltype(rotary)>("precise::rotary");
  return op;
}

const c10::TypedOperatorHandle<decltype(rotary_backward)>& rotary_backward_op() {
  static const auto op = find_op<decltype(rotary_backward)>("precise::rotary_backward");
  return op;
}

Tensor rotary(
    const Tensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool interleaved,
    std::optional<ScalarType> out_dtype) {
  return rotary_op().call(x, cos, sin, interleaved, out_dtype);
}

RotaryGrads rotary_backward(
    const Tensor& grad_output,
    const OptionalTensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool interleaved,
    ScalarType x_dtype,
    std::array<bool, 3> output_mask) {
  return rotary_backward_op().call(grad_output, x, cos, sin, interleaved, x_dtype, output_mask);
}

namespace {

void check_rotary_table(
    const Checker& check, const char* name, const Tensor& table, const Tensor& x) {
  check.tensor(name, table);
  if (table.dim() == 0) {
    check.fail(name, " must have shape (..., pairs), but got ()");
  }
  const c10::SymInt features = x.sym_size(-1);
  const c10::SymInt pairs = table.sym_size(-1);
  if (!holds((pairs * 2).sym_le(features))) {
    check.fail(
        name, " has ", pairs, " columns, but must have one per pair, so at most ", features / 2,
        " for x's ", features, " features. If its columns are duplicated, pass ", name,
        "[..., :", pairs / 2, "], or ", name, "[..., ::2] if they are interleaved.");
  }
  const auto leading = [](const Tensor& t) { return t.sym_sizes().slice(0, t.dim() - 1); };
  if (!broadcasts_to(leading(table), leading(x))) {
    check.fail(
        name, " has shape ", describe(table.sym_sizes()),
        ", whose leading dimensions do not broadcast to those of x's shape ",
        describe(x.sym_sizes()),
        ". For x of shape (B, S, H, D) use (S, 1, pairs); for (B, H, S, D) use (S, pairs).");
  }
}

Checker check_rotary(
    const char* op, const char* name, const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const Checker check(op, name, x);
  if (x.dim() == 0) {
    check.fail(name, " must have shape (..., features), but got ()");
  }
  check_rotary_table(check, "cos", cos, x);
  check_rotary_table(check, "sin", sin, x);
  if (!holds(cos.sym_size(-1).sym_eq(sin.sym_size(-1)))) {
    check.fail("sin must have ", cos.sym_size(-1), " columns like cos, but has ", sin.sym_size(-1));
  }
  return check;
}

}  // namespace

Tensor rotary_output(
    const Tensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool /*interleaved*/,
    std::optional<ScalarType> out_dtype) {
  const Checker check = check_rotary("precise::rotary", "x", x, cos, sin);
  const ScalarType dtype = out_dtype.value_or(x.scalar_type());
  check.dtype("out_dtype", dtype);
  return at::empty_like(x, x.options().dtype(dtype));
}

RotaryGrads rotary_backward_outputs(
    const Tensor& grad_output,
    const OptionalTensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool /*interleaved*/,
    ScalarType x_dtype,
    std::array<bool, 3> output_mask) {
  const Checker check =
      check_rotary("precise::rotary_backward", "grad_output", grad_output, cos, sin);
  check.dtype("x_dtype", x_dtype);
  if (output_mask[1] || output_mask[2]) {
    check.tensor("x", or_undefined(x));
    check.shape("x", *x, grad_output.sym_sizes());
  }
  return {
      output_mask[0] ? at::empty_like(grad_output, grad_output.options().dtype(x_dtype)) : Tensor(),
      output_mask[1] ? at::empty_like(cos) : Tensor(),
      output_mask[2] ? at::empty_like(sin) : Tensor()};
}

Pair<Tensor> RotaryFormula::split(const Tensor& x) const {
  const auto features = [&](c10::SymInt begin, c10::SymInt end, int64_t step) {
    return x.slice_symint(-1, std::move(begin), std::move(end), step).to(dtype);
  };
  if (interleaved) {
    return {features(0, pairs * 2, 2), features(1, pairs * 2, 2)};
  }
  return {features(0, pairs, 1), features(pairs, pairs * 2, 1)};
}

Tensor RotaryFormula::join(const Pair<Tensor>& turned, const Tensor& rest) const {
  std::vector<c10::SymInt> shape = turned.a.sym_sizes().vec();
  shape.back() = pairs * 2;
  const Tensor front = at::stack({turned.a, turned.b}, interleaved ? -1 : -2).reshape_symint(shape);
  return at::cat({front, rest.slice_symint(-1, pairs * 2).to(dtype)}, -1);
}

Tensor RotaryFormula::turn(
    const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& rest) const {
  return join(rotate(split(x), cos.to(dtype), sin.to(dtype)), rest);
}

Pair<Tensor> RotaryFormula::table_terms(const Tensor& grad, const Tensor& x) const {
  return rotary_table_terms(split(grad), split(x));
}

Tensor rotary_composite(
    const Tensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool interleaved,
    std::optional<ScalarType> out_dtype) {
  Tensor out = rotary_output(x, cos, sin, interleaved, out_dtype);
  const RotaryFormula formula{
      cos.sym_size(-1), interleaved,
      arithmetic_dtype({x.scalar_type(), cos.scalar_type(), sin.scalar_type(), out.scalar_type()})};
  return out.copy_(cast_if_needed(formula.turn(x, cos, sin, x), out.scalar_type()));
}

RotaryGrads rotary_backward_composite(
    const Tensor& grad_output,
    const OptionalTensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool interleaved,
    ScalarType x_dtype,
    std::array<bool, 3> output_mask) {
  const auto [grad_x, grad_cos, grad_sin] =
      rotary_backward_outputs(grad_output, x, cos, sin, interleaved, x_dtype, output_mask);
  const RotaryFormula formula{
      cos.sym_size(-1), interleaved,
      arithmetic_dtype({grad_output.scalar_type(), cos.scalar_type(), sin.scalar_type(), x_dtype})};
  if (grad_x.defined()) {
    grad_x.copy_(cast_if_needed(formula.turn(grad_output, cos, -sin, grad_output), x_dtype));
  }
  if (grad_cos.defined() || grad_sin.defined()) {
    const Pair<Tensor> terms = formula.table_terms(grad_output, *x);
    sum_into(grad_cos, terms.a);
    sum_into(grad_sin, terms.b);
  }
  return {grad_x, grad_cos, grad_sin};
}

TORCH_LIBRARY_FRAGMENT(precise, m) {
  define_op(
      m,
      "rotary(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, *, "
      "ScalarType? out_dtype=None) -> Tensor");
  define_op(
      m,
      "rotary_backward(Tensor grad_output, Tensor? x, Tensor cos, Tensor sin, bool interleaved, "
      "ScalarType x_dtype, bool[3] output_mask) -> (Tensor, Tensor, Tensor)");
  register_without_autocast(m, "rotary");
  register_without_autocast(m, "rotary_backward");
}

TORCH_LIBRARY_IMPL(precise, Meta, m) {
  m.impl("rotary", TORCH_FN(rotary_output));
  m.impl("rotary_backward", TORCH_FN(rotary_backward_outputs));
}

TORCH_LIBRARY_IMPL(precise, CompositeExplicitAutograd, m) {
  m.impl("rotary", TORCH_FN(rotary_composite));
  m.impl("rotary_backward", TORCH_FN(rotary_backward_composite));
}

}  // namespace precise
