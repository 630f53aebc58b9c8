#include "cpu/cast.h"

#include "layout/cast.h"

namespace precise::cpu {

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_cast(m, cast_kernels());
}

}  // namespace precise::cpu
