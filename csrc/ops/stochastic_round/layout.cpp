#include "ops/stochastic_round/layout.h"

#include <ATen/ops/empty.h>

#include "ops/stochastic_round/schema.h"

namespace precise {

// The noise goes by an element's row-major index, so x's strides change no bit.
void register_stochastic_round(torch::Library& library, const StochasticRoundKernels& kernels) {
  library.impl(
      "stochastic_round", [kernels](const Tensor& x, ScalarType dtype, const Tensor& seed) {
        Tensor out = stochastic_round_output(x, dtype, seed);
        if (out.numel() == 0) {
          return out;
        }
        const c10::OptionalDeviceGuard guard(x.device());
        const Tensor input = x.contiguous();
        const Tensor rounded = out.is_contiguous() ? out : at::empty(out.sizes(), out.options());
        kernels.round(
            {input_of(input), output_of(rounded), out.numel(), seed.const_data_ptr<int64_t>()});
        return rounded.is_same(out) ? out : out.copy_(rounded);
      });
}

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_stochastic_round(m, cpu::stochastic_round_kernels());
}

}  // namespace precise
