// Stands in for torch's header of this name.
#pragma once

#include <c10/util/Exception.h>
#include <cuda_runtime.h>

inline void C10_CUDA_CHECK(cudaError_t status) {
  TORCH_CHECK(status == cudaSuccess, "CUDA emulator: ", cudaGetErrorString(status));
}
