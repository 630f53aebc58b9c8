#pragma once

#include "layout/cast.h"

namespace precise {

// `linear` has no kernel of its own: it widens a slab of rows, multiplies on torch's BLAS, and
// rounds the product into the result.
struct LinearKernels {
  CastKernels cast;
  // A slab has as many rows as fit in `slab_bytes`, but at least `min_slab_rows`, since BLAS reads
  // the whole weight for each slab.
  int64_t slab_bytes;
  int64_t min_slab_rows;
  // A product with at most this many columns is computed transposed. BLAS vectorises along a row
  // of the result, and takes twice as long if that is very short.
  int64_t max_thin_columns;
};

void register_linear(torch::Library& library, const LinearKernels& kernels);

}  // namespace precise
