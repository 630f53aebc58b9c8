#include "ops/stochastic_round/schema.h"

#include <ATen/ops/empty_like.h>

#include "core/autocast.h"
#include "core/library.h"

namespace precise {

const c10::TypedOperatorHandle<decltype(stochastic_round)>& stochastic_round_op() {
  static const auto op = find_op<decltype(stochastic_round)>("precise::stochastic_round");
  return op;
}

Tensor stochastic_round(const Tensor& x, ScalarType dtype, const Tensor& seed) {
  return stochastic_round_op().call(x, dtype, seed);
}

Tensor stochastic_round_output(const Tensor& x, ScalarType dtype, const Tensor& seed) {
  const Checker check("precise::stochastic_round", "x", x);
  check.narrow_dtype("dtype", dtype);
  check.scalar("seed", seed, at::kLong);
  return at::empty_like(x, x.options().dtype(dtype));
}

// The caller draws the seed, which leaves a pure function. Other devices run the Python reference.
TORCH_LIBRARY_FRAGMENT(precise, m) {
  define_op(m, "stochastic_round(Tensor x, ScalarType dtype, Tensor seed) -> Tensor");
  register_without_autocast(m, "stochastic_round");
}

TORCH_LIBRARY_IMPL(precise, Meta, m) {
  m.impl("stochastic_round", TORCH_FN(stochastic_round_output));
}

}  // namespace precise
