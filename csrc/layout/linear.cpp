#include "layout/linear.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include "math/bits.h"
#include "ops/cast.h"
#include "ops/linear.h"

namespace precise {
namespace {

int64_t row_count(const Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
}

// Calls `f` with matching views of at most `max_rows` rows of `tensors`, which have the same
// leading sizes; all but the first may be undefined. Nothing is reshaped, because that could copy
// it all.
template <size_t N, class F>
void for_each_slab(
    const std::array<Tensor, N>& tensors, int64_t max_rows, const F& f, int64_t dim = 0) {
  const int64_t rows = row_count(tensors[0]);
  if (rows <= max_rows) {
    f(tensors);
    return;
  }
  const int64_t size = tensors[0].size(dim);
  const int64_t longest = std::max<int64_t>(max_rows / (rows / size), 1);
  const int64_t step = ceil_div(size, ceil_div(size, longest));
  for (int64_t begin = 0; begin < size; begin += step) {
    std::array<Tensor, N> slab;
    for (size_t i = 0; i < N; ++i) {
      slab[i] = tensors[i].defined() ? tensors[i].slice(dim, begin, begin + step) : Tensor();
    }
    for_each_slab(slab, max_rows, f, dim + 1);
  }
}

// A reusable matrix in the arithmetic's dtype. Slabs that have that dtype already bypass it.
class SlabBuffer {
 public:
  SlabBuffer(const LinearKernels& kernels, ScalarType dtype) : kernels_(kernels), dtype_(dtype) {}

  Tensor read(const Tensor& slab) {
    if (slab.scalar_type() == dtype_) {
      return as_matrix(slab, dtype_);
    }
    const Tensor& wide = resized_for(slab);
    cast_into(kernels_.cast, slab, wide.view(slab.sizes()));
    return wide;
  }

  // Has `fill` compute a matrix, and rounds it once into the contiguous `slab`.
  template <class Fill>
  void write(const Tensor& slab, const Fill& fill) {
    if (slab.size(-1) <= kernels_.max_thin_columns && row_count(slab) >= kMinSlabRows) {
      write_by_columns(slab, fill);
      return;
    }
    const bool direct = slab.scalar_type() == dtype_;
    Tensor wide = direct ? as_matrix(slab, dtype_) : resized_for(slab);
    fill(wide);
    if (!direct) {
      cast_into(kernels_.cast, wide.view(slab.sizes()), slab);
    }
  }

 private:
  template <class Fill>
  void write_by_columns(const Tensor& slab, const Fill& fill) {
    const Tensor columns = resized_for(slab).view({slab.size(-1), row_count(slab)});
    Tensor wide = columns.t();
    fill(wide);
    const Tensor rounded = cast_if_needed(columns, slab.scalar_type());
    const Tensor matrix = as_matrix(slab, slab.scalar_type());
    for (int64_t column = 0; column < matrix.size(1); ++column) {
      matrix.select(1, column).copy_(rounded[column]);  // ATen's own transpose is serial
    }
  }

  const Tensor& resized_for(const Tensor& slab) {
    if (!matrix_.defined()) {
      matrix_ = at::empty({0}, slab.options().dtype(dtype_));
    }
    return matrix_.resize_({row_count(slab), slab.size(-1)});
  }

  const LinearKernels& kernels_;
  const ScalarType dtype_;
  Tensor matrix_;
};

LinearSizes sizes_of(const Tensor& rows, const Tensor& wide_weight) {
  const int64_t bytes = wide_weight.element_size();
  return {
      row_count(rows), (wide_weight.size(0) + wide_weight.size(1)) * bytes,
      wide_weight.numel() * bytes};
}

Tensor run_linear(
    const LinearKernels& kernels,
    const Tensor& x,
    const Tensor& weight,
    const OptionalTensor& bias,
    std::optional<ScalarType> out_dtype) {
  Tensor out = linear_output(x, weight, bias, out_dtype);
  const c10::OptionalDeviceGuard guard(x.device());
  const at::NoTF32Guard no_tf32;
  const ScalarType dtype = linear_dtype(
      x.scalar_type(), weight, dtype_if_defined(or_undefined(bias)), out.scalar_type());
  const Tensor wide_weight = cast_if_needed(weight, dtype).t();
  const Tensor wide_bias = cast_if_needed(or_undefined(bias), dtype);
  const SlabPlan plan = kernels.plan_forward(sizes_of(x, wide_weight));
  c10::SmallVector<std::array<Tensor, 2>, 1> slabs;
  for_each_slab(
      std::array{x, out}, plan.max_rows, [&](const auto& slab) { slabs.push_back(slab); });

  const auto run_slabs = [&](int64_t begin, int64_t end) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;  // other threads start above it
    SlabBuffer input(kernels, dtype);
    SlabBuffer output(kernels, dtype);
    for (int64_t i = begin; i < end; ++i) {
      const Tensor wide_x = input.read(slabs[i][0]);
      output.write(slabs[i][1], [&](Tensor& y) {
        if (wide_bias.defined()) {
          // addmm with a 1-d bias would go to cuBLASLt, which ignores NoTF32Guard.
          y.copy_(wide_bias).addmm_(wide_x, wide_weight);
        } else {
          at::mm_out(y, wide_x, wide_weight);
        }
      });
    }
  };
  if (plan.parallel_for) {
    plan.parallel_for(slabs.size(), 1, run_slabs);
  } else {
    run_slabs(0, slabs.size());
  }
  return out;
}

LinearGrads run_linear_backward(
    const LinearKernels& kernels,
    const Tensor& grad_output,
    const OptionalTensor& x,
    const Tensor& weight,
    ScalarType x_dtype,
    std::optional<ScalarType> bias_dtype,
    std::array<bool, 3> mask) {
  const auto [grad_x, grad_weight, grad_bias] =
      linear_backward_outputs(grad_output, x, weight, x_dtype, bias_dtype, mask);
  const c10::OptionalDeviceGuard guard(grad_output.device());
  const at::NoTF32Guard no_tf32;
  const ScalarType dtype = linear_dtype(x_dtype, weight, bias_dtype, grad_output.scalar_type());
  const Tensor wide_weight = cast_if_needed(weight, dtype);
  const auto new_sum = [&](const Tensor& grad) {
    return !grad.defined()               ? Tensor()
           : grad.scalar_type() == dtype ? grad.zero_()
                                         : at::zeros(grad.sizes(), wide_weight.options());
  };
  const Tensor weight_sum = new_sum(grad_weight);
  const Tensor bias_sum = new_sum(grad_bias);
  SlabBuffer grads(kernels, dtype);
  SlabBuffer inputs(kernels, dtype);  // a slab of x, then of its gradient
  const std::array tensors{grad_output, mask[1] ? *x : Tensor(), grad_x};
  const int64_t max_rows = kernels.backward_slab_rows(sizes_of(grad_output, wide_weight));
  for_each_slab(tensors, max_rows, [&](const auto& slab) {
    const Tensor grad = grads.read(slab[0]);
    if (mask[1]) {
      weight_sum.addmm_(grad.t(), inputs.read(slab[1]));
    }
    if (mask[2]) {
      bias_sum.addmv_(grad.t(), at::ones({grad.size(0)}, grad.options()));
    }
    if (mask[0]) {
      inputs.write(slab[2], [&](Tensor& result) { at::mm_out(result, grad, wide_weight); });
    }
  });
  for (const auto& [sum, grad] : {std::pair{weight_sum, grad_weight}, {bias_sum, grad_bias}}) {
    if (!sum.is_same(grad)) {
      cast_into(kernels.cast, sum, grad);
    }
  }
  return {grad_x, grad_weight, grad_bias};
}

}  // namespace

void register_linear(torch::Library& library, const LinearKernels& kernels) {
  library.impl(
      "linear", [kernels](
                    const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                    std::optional<ScalarType> out_dtype) {
        return run_linear(kernels, x, weight, bias, out_dtype);
      });
  library.impl(
      "linear_backward",
      [kernels](
          const Tensor& grad_output, const OptionalTensor& x, const Tensor& weight,
          ScalarType x_dtype, std::optional<ScalarType> bias_dtype, std::array<bool, 3> mask) {
        return run_linear_backward(kernels, grad_output, x, weight, x_dtype, bias_dtype, mask);
      });
}

}  // namespace precise
