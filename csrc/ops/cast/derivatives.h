#pragma once

#include "core/tensors.h"

namespace precise {

// Tells autograd that `y` is `x` in another dtype.
void record_cast(const Tensor& x, const Tensor& y);

}  // namespace precise
