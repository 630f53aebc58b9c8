#pragma once

#include "args/rotary.h"
#include "cuda/plan.h"

namespace precise::cuda {

[[nodiscard]] cudaError_t rotary(const RotaryArgs& args, cudaStream_t stream);
[[nodiscard]] cudaError_t rotary_table_grads(const RotaryTableGradArgs& args, cudaStream_t stream);

}  // namespace precise::cuda
