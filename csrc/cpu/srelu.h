#pragma once

#include "args/srelu.h"
#include "cpu/runtime.h"

namespace precise::cpu {

PRECISE_DECLARE_KERNELS(SreluKernels, srelu_kernels)

}  // namespace precise::cpu
