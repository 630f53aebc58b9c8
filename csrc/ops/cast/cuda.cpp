#include "ops/cast/layout.h"

namespace precise {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  register_cast(m, cuda::cast_kernels);
}

}  // namespace precise
