#include "layout/srelu.h"

#include "cuda/srelu.h"
#include "cuda/stream.h"

namespace precise::cuda {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  register_srelu(
      m, {on_current_stream<SreluArgs, srelu_forward>, on_current_stream<SreluArgs, srelu_backward>,
          srelu_scratch_size});
}

}  // namespace precise::cuda
