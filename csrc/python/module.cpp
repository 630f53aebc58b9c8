// The Python module. Ops reach Python through the dispatcher; this holds only what is not an op.
// It uses Python's own API, since pybind11 would add several seconds to the first build.
#include <Python.h>
#include <torch/version.h>

#include "kernel/cpu/runtime.h"

#ifdef PRECISE_CUDA_ARCHITECTURES
#include "python/tuning.h"
#endif

PyMODINIT_FUNC PyInit__precise_C() {
#ifdef PRECISE_CUDA_ARCHITECTURES
  const char* architectures = PRECISE_CUDA_ARCHITECTURES;
  PyMethodDef* methods = precise::cuda::tuning_methods;
#else
  const char* architectures = "";
  PyMethodDef* methods = nullptr;
#endif
  static PyModuleDef definition{PyModuleDef_HEAD_INIT,
                                "_precise_C",
                                nullptr,
                                -1,
                                methods,
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr};
  PyObject* module = PyModule_Create(&definition);
  const char* instruction_set = precise::cpu::isa_name(precise::cpu::active_isa());
  if (module && (PyModule_AddStringConstant(module, "torch_version", TORCH_VERSION) < 0 ||
                 PyModule_AddStringConstant(module, "instruction_set", instruction_set) < 0 ||
                 PyModule_AddStringConstant(module, "cuda_architectures", architectures) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
