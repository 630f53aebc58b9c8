#pragma once

#include "core/checks.h"

namespace precise {

const c10::TypedOperatorHandle<decltype(stochastic_round)>& stochastic_round_op();

// Checks the arguments and allocates the result. This is also the Meta kernel.
decltype(stochastic_round) stochastic_round_output;

}  // namespace precise
