#include "ops/srelu/layout.h"

namespace precise {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  register_srelu(m, cuda::srelu_kernels);
}

}  // namespace precise
