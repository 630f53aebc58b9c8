#pragma once

#include <c10/util/FunctionRef.h>

#include "layout/cast.h"

namespace precise {

// Sizes in the arithmetic's dtype. A row is one of x and one of the result.
struct LinearSizes {
  int64_t rows;
  int64_t row_bytes;
  int64_t weight_bytes;

  int64_t rows_in(int64_t bytes) const {
    return bytes / std::max<int64_t>(row_bytes, 1);
  }
};

// BLAS reads the whole weight for each slab, so a slab that all threads share is never shorter.
inline constexpr int64_t kMinSlabRows = 1024;

struct SlabPlan {
  int64_t max_rows;
  // If set, each thread takes whole slabs through this. Otherwise they go one after another, and
  // the casts and BLAS share each one among the threads.
  void (*parallel_for)(int64_t, int64_t, c10::function_ref<void(int64_t, int64_t)>) = nullptr;
};

// `linear` has no kernel of its own: it widens a slab of rows, multiplies on torch's BLAS, and
// rounds the product into the result.
struct LinearKernels {
  CastKernels cast;
  SlabPlan (*plan_forward)(const LinearSizes&);
  // Backward sums over its slabs in order, so they never go to different threads.
  int64_t (*backward_slab_rows)(const LinearSizes&);
  // A product with at most this many columns is computed transposed. BLAS vectorises along a row
  // of the result, and takes twice as long if that is very short.
  int64_t max_thin_columns;
};

void register_linear(torch::Library& library, const LinearKernels& kernels);

}  // namespace precise
