#include "ops/rms_norm/layout.h"

#include <ATen/ops/empty.h>

#include <numeric>

#include "ops/rms_norm/schema.h"

namespace precise {
namespace {

// A call's inputs with dense rows. Forward has no gradient, and passes its result's dtype instead.
class RmsNormLayout {
 public:
  RmsNormLayout(
      const Tensor& x,
      const Tensor& weight,
      const Tensor& grad,
      std::optional<double> eps,
      ScalarType out_dtype)
      : x_(readable(x)), weight_(readable(weight)), grad_(readable(grad)) {
    at::DimVector leading(x.dim() - 1);
    std::iota(leading.begin(), leading.end(), 0);
    args.rows = rows_of<RmsNormArgs::kOperands>({x_, grad.defined() ? grad_ : x_}, leading);
    args.features = x.size(-1);
    args.eps = rms_norm_eps(x, eps);
    args.in_float64 = rms_norm_dtype(x, weight, out_dtype) == at::kDouble;
    args.x = input_of(x_);
    args.weight = input_of(weight_);
    args.grad = input_of(grad_);
  }

  RmsNormArgs args{};

 private:
  static Tensor readable(const Tensor& tensor) {
    return !tensor.defined()                 ? tensor
           : has_too_many_dimensions(tensor) ? tensor.contiguous()
                                             : with_dense_rows(tensor, tensor.scalar_type());
  }

  const Tensor x_;
  const Tensor weight_;
  const Tensor grad_;
};

}  // namespace

void register_rms_norm(torch::Library& library, const RmsNormKernels& kernels) {
  library.impl(
      "rms_norm", [kernels](
                      const Tensor& x, const OptionalTensor& weight, std::optional<double> eps,
                      std::optional<ScalarType> out_dtype) {
        Tensor y = rms_norm_output(x, weight, eps, out_dtype);
        if (y.numel() > 0) {
          const c10::OptionalDeviceGuard guard(x.device());
          RmsNormLayout layout(x, or_undefined(weight), Tensor(), eps, y.scalar_type());
          layout.args.out = output_of(y);
          kernels.forward(layout.args);
        }
        return y;
      });

  library.impl(
      "rms_norm_backward",
      [kernels](
          const Tensor& grad, const Tensor& x, const OptionalTensor& weight,
          std::optional<double> eps, std::array<bool, 2> mask) -> RmsNormGrads {
        const auto [grad_x, grad_weight] = rms_norm_backward_outputs(grad, x, weight, eps, mask);
        const c10::OptionalDeviceGuard guard(x.device());
        if (x.numel() == 0 || !(mask[0] || mask[1])) {
          return {grad_x, mask[1] ? grad_weight.zero_() : grad_weight};
        }
        RmsNormLayout layout(x, or_undefined(weight), grad, eps, grad.scalar_type());
        RmsNormArgs& args = layout.args;
        args.out = output_of(grad_x);
        args.grad_weight = output_of(grad_weight);
        const int64_t bytes = mask[1] ? kernels.scratch_bytes(args) : 0;
        const Tensor scratch =
            at::empty({ceil_div(bytes, sizeof(double))}, x.options().dtype(at::kDouble));
        args.scratch = scratch.mutable_data_ptr();
        kernels.backward(args);
        return {grad_x, grad_weight};
      });
}

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_rms_norm(m, cpu::rms_norm_kernels());
}

}  // namespace precise
