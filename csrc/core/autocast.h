// Autocast kernels run above autograd, so a cast made in one is recorded like any other.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace precise {

// Calls `f(device type, its Autocast key)` for each kind of device that has autocast.
template <class F>
void for_each_autocast_key(const F& f) {
  using c10::DeviceType;
  for (const DeviceType device :
       {DeviceType::CPU, DeviceType::CUDA, DeviceType::XPU, DeviceType::MPS, DeviceType::XLA,
        DeviceType::HPU, DeviceType::IPU, DeviceType::MTIA, DeviceType::MAIA,
        DeviceType::PrivateUse1}) {
    f(device, at::autocast::get_autocast_dispatch_key_from_device_type(device));
  }
}

inline void call_without_autocast(
    const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.redispatchBoxed(keys - c10::autocast_dispatch_keyset, stack);
}

// The policy of every backward op and of the high-precision ops: cast nothing, and keep autocast
// away from whatever the op calls.
inline void register_without_autocast(torch::Library& library, const char* name) {
  for_each_autocast_key([&](c10::DeviceType, c10::DispatchKey key) {
    library.impl(
        name,
        torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<call_without_autocast>()));
  });
}

}  // namespace precise
