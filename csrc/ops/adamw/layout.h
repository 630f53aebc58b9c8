#pragma once

#include "core/layout.h"
#include "ops/adamw/args.h"

namespace precise {

void register_adamw(torch::Library& library, const AdamwKernels& kernels);

}  // namespace precise
