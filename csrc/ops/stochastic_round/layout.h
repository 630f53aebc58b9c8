#pragma once

#include "core/layout.h"
#include "ops/stochastic_round/args.h"

namespace precise {

void register_stochastic_round(torch::Library& library, const StochasticRoundKernels& kernels);

}  // namespace precise
