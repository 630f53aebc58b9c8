#include "layout/srelu.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "ops/srelu.h"

namespace precise {
namespace {

// Brings a call to the form of Note [Outer, channels, inner]. The channels are all dimensions from
// the first to the last, in memory order, along which any parameter varies. On the fast paths the
// parameters are used where they lie; any other parameter is expanded to one value per channel.
class SreluLayout {
 public:
  // `x` is dense and not empty.
  SreluLayout(const Tensor& x, const PerParameter<Tensor>& parameters)
      : sizes_(x.dim(), 1), strides_(x.dim(), 0) {
    const at::DimVector order = memory_order(x, x.dim());
    const auto varies = [&](int64_t dim) {
      return std::any_of(parameters.begin(), parameters.end(), [&](const Tensor& p) {
        return p.defined() && dim - x.dim() >= -p.dim() && p.size(dim - x.dim()) > 1;
      });
    };
    const auto last = std::find_if(order.rbegin(), order.rend(), varies);
    const auto first = std::make_reverse_iterator(std::find_if(order.begin(), order.end(), varies));
    int64_t channels = 1;
    for (auto dim = last; dim < first; ++dim) {
      sizes_[*dim] = x.size(*dim);
      strides_[*dim] = channels;
      channels *= x.size(*dim);
    }
    const int64_t inner = channels == 1 ? x.numel() : x.stride(*last);
    args.shape = {x.numel() / (channels * inner), channels, inner};
    args.x = input_of(x);

    for (int k = 0; k < kSreluParameters; ++k) {
      const Tensor& p = parameters[k];
      const bool per_channel = p.defined() && p.numel() > 1;
      if (per_channel && !is_per_channel(p)) {
        expanded_[k] = new_per_channel(p.options()).copy_(p);
      }
      args.parameters[k] = {input_of(expanded_[k].defined() ? expanded_[k] : p), per_channel};
    }
  }

  // Whether a tensor shaped like a parameter is a dense array of one value per channel.
  bool is_per_channel(const Tensor& tensor) const {
    if (tensor.numel() != args.shape.channels) {
      return false;
    }
    for (int64_t back = 1; back <= tensor.dim(); ++back) {
      if (tensor.size(-back) > 1 && tensor.stride(-back) != strides_.end()[-back]) {
        return false;
      }
    }
    return true;
  }

  Tensor new_per_channel(const at::TensorOptions& options) const {
    return at::empty_strided(sizes_, strides_, options);
  }

  SreluArgs args{};

 private:
  at::DimVector sizes_;
  at::DimVector strides_;
  PerParameter<Tensor> expanded_;
};

Tensor run_srelu(const SreluKernels& kernels, const SreluInputs& inputs) {
  Tensor y = srelu_output(inputs);
  if (y.numel() > 0) {
    const c10::OptionalDeviceGuard guard(y.device());
    const Tensor x = laid_out_like(inputs.x, y);
    SreluLayout layout(x, inputs.parameters);
    layout.args.out = y.mutable_data_ptr();
    kernels.forward(layout.args);
  }
  return y;
}

SreluGradArray run_srelu_backward(
    const SreluKernels& kernels,
    const Tensor& grad_output,
    const SreluInputs& inputs,
    SreluMask mask) {
  SreluGradArray grads = srelu_backward_outputs(grad_output, inputs, mask);
  const bool with_sums = mask[1] || mask[2] || mask[3] || mask[4];
  const c10::OptionalDeviceGuard guard(inputs.x.device());
  if (inputs.x.numel() == 0 || !(mask[0] || with_sums)) {
    for (const Tensor& grad : grads) {
      if (grad.defined()) {
        grad.zero_();
      }
    }
    return grads;
  }

  // A dense x shares its layout with its gradient; a copy of any other is given that layout.
  const Tensor x =
      inputs.x.is_non_overlapping_and_dense() ? inputs.x : at::empty_like(inputs.x).copy_(inputs.x);
  SreluLayout layout(x, inputs.parameters);
  SreluArgs& args = layout.args;
  args.uniform_grad = unexpanded(grad_output).numel() == 1;
  const Tensor grad = args.uniform_grad ? grad_output : laid_out_like(grad_output, x);
  args.grad = grad.const_data_ptr();
  args.out = output_of(grads[0]).data;

  const at::TensorOptions doubles = x.options().dtype(at::kDouble);
  PerParameter<Tensor> unreduced;
  for (int k = 0; k < kSreluParameters; ++k) {
    if (mask[1 + k] && !layout.is_per_channel(grads[1 + k])) {
      unreduced[k] = layout.new_per_channel(doubles);
    }
    args.parameter_grads[k] = output_of(unreduced[k].defined() ? unreduced[k] : grads[1 + k]);
  }
  const Tensor scratch = with_sums ? at::empty({kernels.scratch_size(args)}, doubles) : Tensor();
  args.scratch = output_of(scratch).as<double>();
  kernels.backward(args);

  for (int k = 0; k < kSreluParameters; ++k) {
    if (unreduced[k].defined()) {
      sum_into(grads[1 + k], unreduced[k]);
    }
  }
  return grads;
}

}  // namespace

void register_srelu(torch::Library& library, const SreluKernels& kernels) {
  library.impl("srelu", srelu_kernel([kernels](const SreluInputs& inputs) {
                 return run_srelu(kernels, inputs);
               }));
  library.impl(
      "srelu_backward",
      srelu_backward_kernel(
          [kernels](const Tensor& grad_output, const SreluInputs& inputs, SreluMask mask) {
            return run_srelu_backward(kernels, grad_output, inputs, mask);
          }));
}

}  // namespace precise
