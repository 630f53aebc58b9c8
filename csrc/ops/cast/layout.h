#pragma once

#include "core/layout.h"
#include "ops/cast/args.h"

namespace precise {

// Rounds `x` once into `out`, which is dense and has the same shape.
void cast_into(const CastKernels& kernels, const Tensor& x, const Tensor& out);

void register_cast(torch::Library& library, const CastKernels& kernels);

}  // namespace precise
