#pragma once

#include "args/srelu.h"
#include "cuda/plan.h"

namespace precise::cuda {

[[nodiscard]] cudaError_t srelu_forward(const SreluArgs& args, cudaStream_t stream);
[[nodiscard]] cudaError_t srelu_backward(const SreluArgs& args, cudaStream_t stream);
int64_t srelu_scratch_size(const SreluArgs& args);

}  // namespace precise::cuda
