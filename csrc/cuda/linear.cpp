#include "layout/linear.h"

#include "cuda/cast.h"
#include "cuda/stream.h"

namespace precise::cuda {
namespace {

// Large enough to fill the card and to hide a slab's three launches.
int64_t linear_slab_rows(const LinearSizes& sizes) {
  return std::max(kMinSlabRows, sizes.rows_in(64 << 20));
}

SlabPlan plan_linear_forward(const LinearSizes& sizes) {
  return {linear_slab_rows(sizes)};
}

}  // namespace

TORCH_LIBRARY_IMPL(precise, CUDA, m) {
  const CastKernels casts{on_current_stream<CastArgs, cast>};
  register_linear(m, {casts, plan_linear_forward, linear_slab_rows, /*max_thin_columns=*/0});
}

}  // namespace precise::cuda
