#include "ops/rotary/layout.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include "ops/rotary/schema.h"

namespace precise {
namespace {

void rotate_into(
    const RotaryKernels& kernels,
    const Tensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool interleaved,
    bool inverse,
    const Tensor& out) {
  if (out.numel() == 0) {
    return;
  }
  if (out.stride(-1) != 1 && out.size(-1) > 1) {
    const Tensor contiguous = at::empty(out.sizes(), out.options());
    rotate_into(kernels, x, cos, sin, interleaved, inverse, contiguous);
    out.copy_(contiguous);
    return;
  }
  const ScalarType dtype =
      arithmetic_dtype({x.scalar_type(), cos.scalar_type(), sin.scalar_type(), out.scalar_type()});
  at::DimVector table_sizes(x.sizes());
  table_sizes.back() = cos.size(-1);
  const std::array<Tensor, RotaryArgs::kOperands> operands{
      out, with_dense_rows(x, x.scalar_type()), with_dense_rows(cos, dtype).expand(table_sizes),
      with_dense_rows(sin, dtype).expand(table_sizes)};
  kernels.rotate(
      {rows_of<RotaryArgs::kOperands>(operands, memory_order(out, out.dim() - 1)), x.size(-1),
       cos.size(-1), interleaved, inverse, output_of(out), input_of(operands[RotaryArgs::kX]),
       input_of(operands[RotaryArgs::kCos]), input_of(operands[RotaryArgs::kSin])});
}

// Both tables' gradients in float64, still to be summed over their first dimension. The others
// are those that the two tables broadcast to.
Pair<Tensor> table_sums(
    const RotaryKernels& kernels,
    const Tensor& grad,
    const Tensor& x,
    const Tensor& cos,
    const Tensor& sin,
    bool interleaved) {
  at::DimVector sizes = at::infer_size_dimvector(cos.sizes(), sin.sizes());
  const at::TensorOptions doubles = x.options().dtype(at::kDouble);
  if (x.numel() == 0 || cos.size(-1) == 0) {
    const Tensor zeros = at::zeros(sizes, doubles);
    return {zeros, zeros};
  }
  at::DimVector kept;
  at::DimVector summed;
  for (int64_t dim = 0; dim + 1 < x.dim(); ++dim) {
    (broadcast_size(c10::fromIntArrayRefSlow(sizes), dim, x.dim()) == 1 ? summed : kept)
        .push_back(dim);
  }
  const std::array<Tensor, 2> operands{
      with_dense_rows(grad, grad.scalar_type()), with_dense_rows(x, x.scalar_type())};
  const Rows<2> summed_rows = rows_of<2>(operands, summed);

  // Enough sums to fill a card, as long as each has a fair number of terms.
  constexpr int64_t kTargetSums = 1 << 18;
  constexpr int64_t kMinSlotRows = 256;
  const int64_t slots = ceil_div(kTargetSums, c10::multiply_integers(sizes));
  const int64_t slot_rows =
      std::min(summed_rows.count(), std::max(kMinSlotRows, ceil_div(summed_rows.count(), slots)));
  sizes.insert(sizes.begin(), ceil_div(summed_rows.count(), slot_rows));
  const Pair<Tensor> sums{at::empty(sizes, doubles), at::empty(sizes, doubles)};
  kernels.table_grads(
      {rows_of<2>(operands, kept), summed_rows, cos.size(-1), interleaved,
       input_of(operands[RotaryTableGradArgs::kGrad]), input_of(operands[RotaryTableGradArgs::kX]),
       slot_rows, sums.a.mutable_data_ptr<double>(), sums.b.mutable_data_ptr<double>()});
  return sums;
}

}  // namespace

void register_rotary(torch::Library& library, const RotaryKernels& kernels) {
  library.impl(
      "rotary", [kernels](
                    const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved,
                    std::optional<ScalarType> out_dtype) {
        if (has_too_many_dimensions(x)) {
          return rotary_composite(x, cos, sin, interleaved, out_dtype);
        }
        Tensor out = rotary_output(x, cos, sin, interleaved, out_dtype);
        const c10::OptionalDeviceGuard guard(x.device());
        rotate_into(kernels, x, cos, sin, interleaved, /*inverse=*/false, out);
        return out;
      });

  library.impl(
      "rotary_backward",
      [kernels](
          const Tensor& grad, const OptionalTensor& x, const Tensor& cos, const Tensor& sin,
          bool interleaved, ScalarType x_dtype, std::array<bool, 3> mask) -> RotaryGrads {
        if (has_too_many_dimensions(grad)) {
          return rotary_backward_composite(grad, x, cos, sin, interleaved, x_dtype, mask);
        }
        const auto [grad_x, grad_cos, grad_sin] =
            rotary_backward_outputs(grad, x, cos, sin, interleaved, x_dtype, mask);
        const c10::OptionalDeviceGuard guard(grad.device());
        if (mask[0]) {
          rotate_into(kernels, grad, cos, sin, interleaved, /*inverse=*/true, grad_x);
        }
        if (mask[1] || mask[2]) {
          const Pair<Tensor> sums = table_sums(kernels, grad, *x, cos, sin, interleaved);
          sum_into(grad_cos, sums.a);
          sum_into(grad_sin, sums.b);
        }
        return {grad_x, grad_cos, grad_sin};
      });
}

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_rotary(m, cpu::rotary_kernels());
}

}  // namespace precise
