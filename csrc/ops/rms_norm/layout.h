#pragma once

#include "core/layout.h"
#include "ops/rms_norm/args.h"

namespace precise {

void register_rms_norm(torch::Library& library, const RmsNormKernels& kernels);

}  // namespace precise
