// What an op tells autograd about itself.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <vector>

#include "core/checks.h"

namespace precise {

// One entry per tensor argument of an op. An undefined gradient or tangent is zero.
using Tensors = std::vector<Tensor>;

// A float64 holds any flag, dtype, size or real number exactly.
using Options = std::vector<double>;

template <class T>
using OptionValue = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

// A call as its derivatives see it.
struct Call {
  Tensors inputs;   // undefined where omitted, or not saved
  Options options;  // the other arguments

  template <class T>
  T option(size_t i) const {
    return static_cast<T>(static_cast<OptionValue<T>>(options[i]));
  }
};

// Note [Derivatives]
// Let an op be y = f(z), with z all its tensors, J its Jacobian, and H(g) the Hessian of g . f(z).
// Its backward op is b(g, z) = J^T g. Since H is symmetric, both derivatives of b are made of
// products that the op has anyway, plus one:
//
//   forward mode, given tangents (g', z'):   b' = J^T g' + H(g) z'
//   reverse mode, given a cotangent v:       dg = J v,   dz = H(g) v
//
// So an op supplies three products. They are written in differentiable ops, which gives every
// higher order too, and they run with autocast off.
struct Derivatives {
  const char* name;
  // J^T g for the wanted inputs: one call of the backward op.
  Tensors (*vjp)(const Call&, const Tensor& grad, const std::vector<bool>& wanted);
  // J v, or anything that expands to it. At least one tangent is defined, and the result is
  // never one of them, since in-place ops on y will write to it.
  Tensor (*jvp)(const Call&, const Tensors& tangents);
  // H(g) v, for the wanted inputs at least. Null if `vjp` does not use a backward op.
  Tensors (*hvp)(
      const Call&, const Tensor& grad, const Tensors& tangents, const std::vector<bool>& wanted);
};

bool is_tracked(const Tensor& tensor);

// Whether either mode of autograd has to know about a call with these tensors.
template <class... Arguments>
bool any_tracked(const Arguments&... arguments) {
  return (is_tracked(or_undefined(arguments)) || ...);
}

// Gives `result` its grad_fn and its tangent. Saves the inputs for which `save` is true.
void record_call(
    const Derivatives&, const Call&, const std::vector<bool>& save, const Tensor& result);

// The same for a call of the backward op.
void record_backward_call(
    const Derivatives&, const Call&, const Tensor& grad, const Tensors& results);

template <class Signature, class... Arguments>
auto below_autograd(
    const c10::TypedOperatorHandle<Signature>& op,
    c10::DispatchKeySet keys,
    const Arguments&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.redispatch(keys & c10::after_autograd_keyset, arguments...);
}

template <class... Arguments>
Tensors tensors(const Arguments&... arguments) {
  return {or_undefined(arguments)...};
}

template <class... T>
Options encode(T... options) {
  return {static_cast<double>(static_cast<OptionValue<T>>(options))...};
}

// sum_like of each wanted input and its terms.
Tensors sum_like_inputs(const Call& call, const Tensors& terms, const std::vector<bool>& wanted);

template <class... T>
Tensors to_tensors(const std::tuple<T...>& tuple) {
  return std::apply(tensors<T...>, tuple);
}

template <size_t N>
std::array<bool, N> to_mask(const std::vector<bool>& wanted) {
  std::array<bool, N> mask{};
  std::copy_n(wanted.begin(), N, mask.begin());
  return mask;
}

}  // namespace precise
