#pragma once

#include "core/checks.h"

namespace precise {

const c10::TypedOperatorHandle<decltype(cast)>& cast_op();

// Checks the arguments and allocates the result. This is also the Meta kernel.
Tensor cast_output(const Tensor& x, ScalarType dtype);

// `cast`, but `x` itself if it has that dtype already or is undefined.
Tensor cast_if_needed(const Tensor& x, ScalarType dtype);

}  // namespace precise
