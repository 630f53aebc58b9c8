#include "cpu/rotary.h"

#include "layout/rotary.h"

namespace precise::cpu {

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_rotary(m, rotary_kernels());
}

}  // namespace precise::cpu
