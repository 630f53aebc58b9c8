#pragma once

#include "args/cast.h"
#include "cuda/plan.h"

namespace precise::cuda {

[[nodiscard]] cudaError_t cast(const CastArgs& args, cudaStream_t stream);

}  // namespace precise::cuda
