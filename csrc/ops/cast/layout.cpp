#include "ops/cast/layout.h"

#include <ATen/ops/empty.h>

#include "ops/cast/schema.h"

namespace precise {

void cast_into(const CastKernels& kernels, const Tensor& x, const Tensor& out) {
  if (out.numel() == 0) {
    return;
  }
  if (const Tensor distinct = unexpanded(x); distinct.numel() < x.numel()) {
    const Tensor rounded = at::empty(distinct.sizes(), out.options());
    cast_into(kernels, distinct, rounded);
    out.copy_(rounded);
    return;
  }
  const Tensor dense = laid_out_like(x, out);
  kernels.cast({input_of(dense), output_of(out), out.numel()});
}

void register_cast(torch::Library& library, const CastKernels& kernels) {
  library.impl("cast", [kernels](const Tensor& x, ScalarType dtype) {
    Tensor out = cast_output(x, dtype);
    const c10::OptionalDeviceGuard guard(x.device());
    cast_into(kernels, x, out);
    return out;
  });
}

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_cast(m, cpu::cast_kernels());
}

}  // namespace precise
