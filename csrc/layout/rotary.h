#pragma once

#include "args/rotary.h"
#include "layout/common.h"

namespace precise {

void register_rotary(torch::Library& library, const RotaryKernels& kernels);

}  // namespace precise
