#include "ops/rms_norm/layout.h"

namespace precise {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  register_rms_norm(m, cuda::rms_norm_kernels);
}

}  // namespace precise
