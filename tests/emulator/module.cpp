// The emulator's controls, for backend.py.
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include "emulator.h"
#include "python/tuning.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  if (PyModule_AddFunctions(module.ptr(), precise::cuda::tuning_methods) < 0) {
    throw pybind11::error_already_set();
  }
  module.def("start", [](int order) {
    emulator::settings.order = emulator::Order{order};
    emulator::launches.clear();
  });
  // Since `start`, as (the kernel's address in the library's file, whether it made a wide access).
  module.def("launches", [] {
    pybind11::list launches;
    for (const auto& [kernel, wide] : emulator::launches) {
      Dl_info library;
      dladdr(kernel, &library);
      launches.append(
          pybind11::make_tuple(
              static_cast<char*>(kernel) - static_cast<char*>(library.dli_fbase), wide));
    }
    return launches;
  });
}
