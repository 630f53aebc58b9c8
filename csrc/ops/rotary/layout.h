#pragma once

#include "core/layout.h"
#include "ops/rotary/args.h"

namespace precise {

void register_rotary(torch::Library& library, const RotaryKernels& kernels);

}  // namespace precise
