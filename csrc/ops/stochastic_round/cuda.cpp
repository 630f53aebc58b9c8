#include "ops/stochastic_round/layout.h"

namespace precise {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  register_stochastic_round(m, cuda::stochastic_round_kernels);
}

}  // namespace precise
