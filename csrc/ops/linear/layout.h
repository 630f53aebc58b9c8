#pragma once

#include "ops/linear/tiles.h"

namespace precise {

void register_linear(torch::Library& library, const LinearKernels& kernels);

}  // namespace precise
