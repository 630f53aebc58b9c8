#pragma once

#include "args/srelu.h"
#include "layout/common.h"

namespace precise {

void register_srelu(torch::Library& library, const SreluKernels& kernels);

}  // namespace precise
