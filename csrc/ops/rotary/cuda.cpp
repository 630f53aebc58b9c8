#include "ops/rotary/layout.h"

namespace precise {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  register_rotary(m, cuda::rotary_kernels);
}

}  // namespace precise
