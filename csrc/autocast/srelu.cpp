#include "ops/srelu.h"

#include "autocast/common.h"

namespace precise {

// As for PReLU, x takes the region's dtype. The kernels read parameters of any dtype, so those are
// left alone. The cast bypasses autocast's weight cache, whose copies go stale after an optimizer
// step and carry no gradient if first made under no_grad.
TORCH_LIBRARY_FRAGMENT(precise, m) {
  for_each_autocast_key([&](c10::DeviceType device, c10::DispatchKey key) {
    const auto kernel = [device](
                            const Tensor& x, const OptionalTensor& threshold_l,
                            const OptionalTensor& threshold_r, const OptionalTensor& alpha_l,
                            const OptionalTensor& alpha_r) {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      const ScalarType dtype = at::autocast::get_autocast_dtype(device);
      const bool casts = at::autocast::is_eligible(x, device) && x.scalar_type() != dtype;
      return srelu(casts ? x.to(dtype) : x, threshold_l, threshold_r, alpha_l, alpha_r);
    };
    m.impl("srelu", torch::dispatch(key, kernel));
  });
  register_without_autocast(m, "srelu_backward");
}

}  // namespace precise
