#include "layout/linear.h"

#include <ATen/Context.h>

#include "cpu/cast.h"
#include "math/bits.h"

namespace precise::cpu {
namespace {

// Up to here, a slab that stays in cache between the casts and the product is fastest. With a
// larger weight the product takes nearly all the time, and BLAS is faster on long slabs.
constexpr int64_t kMaxCachedWeightBytes = 1 << 20;

int64_t shared_slab_rows(const LinearSizes& sizes) {
  const int64_t bytes = sizes.weight_bytes <= kMaxCachedWeightBytes ? 4 << 20 : 64 << 20;
  return std::max(kMinSlabRows, sizes.rows_in(bytes));
}

SlabPlan plan_linear_forward(const LinearSizes& sizes) {
  const int64_t threads = thread_count();
  const int64_t own_rows = std::max<int64_t>(256, sizes.rows_in(1 << 20));
  // MKL runs serially inside torch's threads. Another BLAS may have a pool of its own.
  if (!at::hasMKL() || sizes.weight_bytes > kMaxCachedWeightBytes ||
      sizes.rows < threads * own_rows) {
    return {shared_slab_rows(sizes)};
  }
  return {ceil_div(sizes.rows, round_up(ceil_div(sizes.rows, own_rows), threads)), parallel_for};
}

}  // namespace

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_linear(
      m, {cast_kernels(), plan_linear_forward, shared_slab_rows, /*max_thin_columns=*/4});
}

}  // namespace precise::cpu
