#include "ops/cast.h"

#include "autograd/common.h"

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
  if (any_tracked(x)) {
    record_call(kCastDerivatives, {{x}, encode(x.scalar_type(), dtype)}, {false}, y);
  }
  return y;
}

}  // namespace

TORCH_LIBRARY_IMPL(precise, Autograd, m) {
  m.impl("cast", TORCH_FN(cast_autograd));
}

}  // namespace precise
