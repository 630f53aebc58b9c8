#include "ops/cast/schema.h"

#include <ATen/ops/empty_like.h>

#include "core/autocast.h"
#include "core/library.h"
#include "kernel/rounding.h"

namespace precise {

const c10::TypedOperatorHandle<decltype(cast)>& cast_op() {
  static const auto op = find_op<decltype(cast)>("precise::cast");
  return op;
}

Tensor cast(const Tensor& x, ScalarType dtype) {
  return cast_op().call(x, dtype);
}

Tensor cast_if_needed(const Tensor& x, ScalarType dtype) {
  return !x.defined() || x.scalar_type() == dtype ? x : cast(x, dtype);
}

Tensor cast_output(const Tensor& x, ScalarType dtype) {
  Checker("precise::cast", "x", x).dtype("dtype", dtype);
  return at::empty_like(x, x.options().dtype(dtype));
}

namespace {

// See Note [Rounding once].
Tensor cast_composite(const Tensor& x, ScalarType dtype) {
  Tensor out = cast_output(x, dtype);
  if (x.scalar_type() != at::kDouble || out.element_size() != 2) {
    return out.copy_(x);
  }

  const Tensor bits = x.view(at::kLong);
  const Tensor odd = bits.bitwise_or(bits.bitwise_and(kBitsBelowOdd).add(kBitsBelowOdd))
                         .bitwise_and(~kBitsBelowOdd);
  return out.copy_(odd.view(at::kDouble));
}

}  // namespace

// A cast's backward is a cast, so there is no second op.
TORCH_LIBRARY_FRAGMENT(precise, m) {
  define_op(m, "cast(Tensor x, ScalarType dtype) -> Tensor");
  register_without_autocast(m, "cast");
}

TORCH_LIBRARY_IMPL(precise, Meta, m) {
  m.impl("cast", TORCH_FN(cast_output));
}

TORCH_LIBRARY_IMPL(precise, CompositeExplicitAutograd, m) {
  m.impl("cast", TORCH_FN(cast_composite));
}

}  // namespace precise
