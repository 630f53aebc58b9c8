#include "ops/adamw/layout.h"

namespace precise {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  register_adamw(m, cuda::adamw_kernels);
}

}  // namespace precise
