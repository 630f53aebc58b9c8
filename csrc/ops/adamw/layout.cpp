#include "ops/adamw/layout.h"

#include <ATen/ops/empty_like.h>

#include "ops/adamw/schema.h"

namespace precise {
namespace {

// One parameter's arrays, as they are or as copies that are laid out like the parameter.
class AdamwLayout {
 public:
  AdamwLayout(const AdamwCall& call, size_t i) {
    const Tensor& param = call.params[i];
    model_ = param.is_non_overlapping_and_dense() ? param : at::empty_like(param);
    const Tensor& given = call.grads[i];
    const bool wide_grad = given.scalar_type() != param.scalar_type();
    grad_ = laid_out_like(wide_grad ? given.to(at::kFloat) : given, model_);
    dtypes = {input_of(param).dtype, wide_grad, call.exp_avgs[i].scalar_type() == at::kFloat};
    tensor = {
        written(param),
        grad_.const_data_ptr(),
        static_cast<int16_t*>(written(call.remainders[i])),
        written(call.exp_avgs[i]),
        written(call.exp_avg_sqs[i]),
        call.max_exp_avg_sqs.empty() ? nullptr : written(call.max_exp_avg_sqs[i]),
        call.steps[i].const_data_ptr<float>(),
        param.numel(),
        call.ids[i],
        static_cast<uint32_t>(call.offsets[i])};
    has_copies = !copies_.empty() || !grad_.is_same(given);
  }

  void copy_back() const {
    for (const auto& [original, copy] : copies_) {
      original.copy_(copy);
    }
  }

  AdamwDtypes dtypes;
  AdamwTensor tensor;
  bool has_copies;

 private:
  void* written(const Tensor& original) {
    const Tensor dense = laid_out_like(original, model_);
    if (!dense.is_same(original)) {
      copies_.emplace_back(original, dense);
    }
    return dense.mutable_data_ptr();
  }

  Tensor model_;
  Tensor grad_;
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

AdamwScalars adamw_scalars(const AdamwCall& call) {
  const bool lr_on_device = call.lr.device() == call.params[0].device();
  return {
      call.options, lr_on_device ? 0 : input_of(call.lr).load<double>(0),
      lr_on_device ? input_of(call.lr) : AnyInput{}, input_of(call.grad_scale).as<float>(),
      input_of(call.found_inf).as<float>()};
}

// Parameters of the same dtypes share one call of the kernel. One that needs copies goes alone, so
// that only its own are alive.
void run_adamw(const AdamwKernels& kernels, const AdamwCall& call) {
  check_adamw(call);
  if (call.params.empty()) {
    return;
  }
  const c10::OptionalDeviceGuard guard(call.params[0].device());
  const AdamwScalars scalars = adamw_scalars(call);
  std::vector<std::pair<AdamwDtypes, std::vector<AdamwTensor>>> groups;
  for (size_t i = 0; i < call.params.size(); ++i) {
    if (call.params[i].numel() == 0) {
      continue;
    }
    const AdamwLayout layout(call, i);
    if (layout.has_copies) {
      kernels.step({scalars, layout.dtypes, &layout.tensor, 1});
      layout.copy_back();
      continue;
    }
    const auto group = std::find_if(
        groups.begin(), groups.end(), [&](const auto& g) { return g.first == layout.dtypes; });
    if (group == groups.end()) {
      groups.push_back({layout.dtypes, {layout.tensor}});
    } else {
      group->second.push_back(layout.tensor);
    }
  }
  for (const auto& [dtypes, tensors] : groups) {
    kernels.step({scalars, dtypes, tensors.data(), static_cast<int64_t>(tensors.size())});
  }
}

}  // namespace

void register_adamw(torch::Library& library, const AdamwKernels& kernels) {
  library.impl(
      "adamw_", adamw_kernel([kernels](const AdamwCall& call) { run_adamw(kernels, call); }));
}

TORCH_LIBRARY_IMPL(precise, CPU, m) {
  register_adamw(m, cpu::adamw_kernels());
}

}  // namespace precise
