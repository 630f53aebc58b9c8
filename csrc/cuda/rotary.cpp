#include "layout/rotary.h"

#include "cuda/rotary.h"
#include "cuda/stream.h"

namespace precise::cuda {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  register_rotary(
      m, {on_current_stream<RotaryArgs, rotary>,
          on_current_stream<RotaryTableGradArgs, rotary_table_grads>});
}

}  // namespace precise::cuda
