#include "layout/linear.h"

#include "cuda/cast.h"
#include "cuda/stream.h"

namespace precise::cuda {

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  // A slab is large enough to fill the card and to hide its three launches.
  const CastKernels casts{on_current_stream<CastArgs, cast>};
  register_linear(
      m, {casts, /*slab_bytes=*/int64_t{64} << 20, /*min_slab_rows=*/1024, /*max_thin_columns=*/0});
}

}  // namespace precise::cuda
