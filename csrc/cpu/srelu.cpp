#include "cpu/srelu.h"

#include "layout/srelu.h"

namespace precise::cpu {

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_srelu(m, srelu_kernels());
}

}  // namespace precise::cpu
