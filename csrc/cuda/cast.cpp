#include "layout/cast.h"

#include "cuda/cast.h"
#include "cuda/stream.h"

namespace precise::cuda {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  register_cast(m, {on_current_stream<CastArgs, cast>});
}

}  // namespace precise::cuda
