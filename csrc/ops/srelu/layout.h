#pragma once

#include "core/layout.h"
#include "ops/srelu/args.h"

namespace precise {

void register_srelu(torch::Library& library, const SreluKernels& kernels);

}  // namespace precise
