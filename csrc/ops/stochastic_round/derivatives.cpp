// On average the result is x, so its derivatives are those of a cast.
#include "ops/cast/derivatives.h"

#include "core/autograd.h"
#include "ops/stochastic_round/schema.h"

namespace precise {
namespace {

Tensor stochastic_round_autograd(
    c10::DispatchKeySet keys, const Tensor& x, ScalarType dtype, const Tensor& seed) {
  Tensor y = below_autograd(stochastic_round_op(), keys, x, dtype, seed);
  record_cast(x, y);
  return y;
}

}  // namespace

TORCH_LIBRARY_IMPL(precise, Autograd, m) {
  m.impl("stochastic_round", TORCH_FN(stochastic_round_autograd));
}

}  // namespace precise
