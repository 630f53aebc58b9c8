#include "layout/linear.h"

#include "cpu/cast.h"

namespace precise::cpu {

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  // A slab stays in cache between the casts and the product.
  register_linear(
      m, {cast_kernels(), /*slab_bytes=*/int64_t{4} << 20, /*min_slab_rows=*/1024,
          /*max_thin_columns=*/4});
}

}  // namespace precise::cpu
