// The Python module. Ops reach Python through the dispatcher; this holds only what is not an op.
#include <pybind11/pybind11.h>
#include <torch/version.h>

#include "kernel/cpu/runtime.h"

#ifdef PRECISE_CUDA_ARCHITECTURES
#include "python/tuning.h"
#endif

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.attr("torch_version") = TORCH_VERSION;
  module.attr("instruction_set") = precise::cpu::isa_name(precise::cpu::active_isa());
#ifdef PRECISE_CUDA_ARCHITECTURES
  module.attr("cuda_architectures") = PRECISE_CUDA_ARCHITECTURES;
  precise::cuda::bind_tuning(module);
#else
  module.attr("cuda_architectures") = "";
#endif
}
