#pragma once

#include "args/rotary.h"
#include "cpu/runtime.h"

namespace precise::cpu {

PRECISE_DECLARE_KERNELS(RotaryKernels, rotary_kernels)

}  // namespace precise::cpu
