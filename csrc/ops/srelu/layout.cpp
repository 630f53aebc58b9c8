#include "ops/srelu/layout.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "ops/srelu/schema.h"

namespace precise {
namespace {

using Parameters = PerParameter<Tensor>;

// Dimensions count from the end here, as they do in broadcasting.
bool varies_along(const Tensor& parameter, int64_t dim) {
  return parameter.defined() && dim >= -parameter.dim() && parameter.size(dim) > 1;
}

bool any_varies_along(const Parameters& parameters, int64_t dim) {
  return std::any_of(
      parameters.begin(), parameters.end(), [&](const Tensor& p) { return varies_along(p, dim); });
}

// Brings a call to the form of Note [Outer, channels, inner]. The channels are all dimensions from
// the first to the last, in memory order, along which any parameter varies, but for those that make
// samples. On the fast paths the parameters are used where they lie; any other parameter is
// expanded to one value per channel.
class SreluLayout {
 public:
  // `x` is dense and not empty.
  SreluLayout(const Tensor& x, const PerParameter<Tensor>& parameters)
      : sizes_(x.dim(), 1), strides_(x.dim(), 0) {
    constexpr int64_t kMinSampleSize = 1024;
    const at::DimVector order = memory_order(x, x.dim());
    const auto varies = [&](int64_t dim) { return any_varies_along(parameters, dim - x.dim()); };
    const auto gap = std::find_if_not(order.begin(), order.end(), varies);
    const bool has_samples = gap != order.begin() && std::any_of(gap, order.end(), varies) &&
                             x.stride(gap[-1]) >= kMinSampleSize;
    const auto samples_end = has_samples ? gap : order.begin();
    const auto first = std::find_if(samples_end, order.end(), varies);
    const auto end = std::find_if(order.rbegin(), order.rend(), varies).base();
    const int64_t channels = number_channels(x, first, end);
    args.samples = number_channels(x, order.begin(), samples_end) / channels;
    const int64_t inner = channels == 1 ? x.numel() : x.stride(end[-1]);
    args.shape = {x.numel() / (channel_count_ * inner), channels, inner};
    args.x = input_of(x);

    for (int k = 0; k < kSreluParameters; ++k) {
      const Tensor& p = parameters[k];
      const bool per_channel = p.defined() && p.numel() > 1;
      if (per_channel && !is_per_channel(p)) {
        expanded_[k] = new_per_channel(p.options()).copy_(p);
      } else if (p.defined() && p.device() != x.device()) {
        // A CPU scalar is filled in on the device: a copy would synchronise.
        expanded_[k] = at::empty({}, p.options().device(x.device())).fill_(p.item());
      }
      args.parameters[k] = {input_of(expanded_[k].defined() ? expanded_[k] : p), per_channel};
    }
  }

  // Whether a tensor shaped like a parameter is a dense array of one value per channel.
  bool is_per_channel(const Tensor& tensor) const {
    if (tensor.numel() != channel_count_) {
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
  // Gives the dimensions [begin, end) of `x` the next outer places among the channels. Returns how
  // many channels there are so far.
  int64_t number_channels(const Tensor& x, const int64_t* begin, const int64_t* end) {
    for (const int64_t* dim = end; dim > begin;) {
      --dim;
      sizes_[*dim] = x.size(*dim);
      strides_[*dim] = channel_count_;
      channel_count_ *= x.size(*dim);
    }
    return channel_count_;
  }

  int64_t channel_count_ = 1;  // of all samples
  at::DimVector sizes_;
  at::DimVector strides_;
  PerParameter<Tensor> expanded_;
};

// `x` and its gradient, if wanted, are dense and laid out alike.
void srelu_backward_into(
    const SreluKernels& kernels,
    const Tensor& grad_output,
    const Tensor& x,
    const Parameters& parameters,
    const SreluGradArray& grads) {
  const at::TensorOptions doubles = x.options().dtype(at::kDouble);
  SreluGradArray outputs = grads;  // or float64 sums from which to make them
  SreluLayout layout(x, parameters);
  SreluArgs& args = layout.args;
  args.uniform_grad = unexpanded(grad_output).numel() == 1;
  const Tensor grad = args.uniform_grad ? grad_output : laid_out_like(grad_output, x);
  args.grad = input_of(grad).data;
  args.out = output_of(grads[0]).data;
  bool with_sums = false;
  for (int k = 1; k <= kSreluParameters; ++k) {
    if (grads[k].defined() && !layout.is_per_channel(grads[k])) {
      outputs[k] = layout.new_per_channel(doubles);
    }
    args.parameter_grads[k - 1] = output_of(outputs[k]);
    with_sums |= grads[k].defined();
  }
  const Tensor scratch = with_sums ? at::empty({kernels.scratch_size(args)}, doubles) : Tensor();
  args.scratch = output_of(scratch).as<double>();
  kernels.backward(args);
  for (int k = 1; k <= kSreluParameters; ++k) {
    if (!outputs[k].is_same(grads[k])) {
      sum_into(grads[k], outputs[k]);
    }
  }
}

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
  const c10::OptionalDeviceGuard guard(inputs.x.device());
  if (inputs.x.numel() == 0 || mask == SreluMask{}) {
    for (const Tensor& grad : grads) {
      if (grad.defined()) {
        grad.zero_();
      }
    }
    return grads;
  }
  // A dense x shares its layout with its gradient; a copy of any other is given that layout.
  const Tensor& x = inputs.x;
  srelu_backward_into(
      kernels, grad_output, x.is_non_overlapping_and_dense() ? x : at::empty_like(x).copy_(x),
      inputs.parameters, grads);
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

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_srelu(m, cpu::srelu_kernels());
}

}  // namespace precise
