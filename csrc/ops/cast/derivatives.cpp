#include "ops/cast/derivatives.h"

#include "core/autograd.h"
#include "ops/cast/schema.h"

namespace precise {
namespace {

enum CastOption { kCastFrom, kCastTo };

Tensors cast_vjp(const Call& call, const Tensor& grad, const std::vector<bool>& /*wanted*/) {
  return {cast_if_needed(grad, call.option<ScalarType>(kCastFrom))};
}

Tensor cast_jvp(const Call& call, const Tensors& tangents) {
  return cast(tangents[0], call.option<ScalarType>(kCastTo));
}

constexpr Derivatives kCastDerivatives{"PreciseCast", cast_vjp, cast_jvp, nullptr};

Tensor cast_autograd(c10::DispatchKeySet keys, const Tensor& x, ScalarType dtype) {
  Tensor y = below_autograd(cast_op(), keys, x, dtype);
  record_cast(x, y);
  return y;
}

}  // namespace

void record_cast(const Tensor& x, const Tensor& y) {
  if (any_tracked(x)) {
    record_call(kCastDerivatives, {{x}, encode(x.scalar_type(), y.scalar_type())}, {false}, y);
  }
}

TORCH_LIBRARY_IMPL(precise, Autograd, m) {
  m.impl("cast", TORCH_FN(cast_autograd));
}

}  // namespace precise
