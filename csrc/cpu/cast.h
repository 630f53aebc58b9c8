#pragma once

#include "args/cast.h"
#include "cpu/runtime.h"

namespace precise::cpu {

PRECISE_DECLARE_KERNELS(CastKernels, cast_kernels)

}  // namespace precise::cpu
