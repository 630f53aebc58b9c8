// What the CUDA kernels need from the process. core/cuda.cpp supplies it, and so do the tests.
#pragma once

#include <cuda_runtime.h>

// Keeps a kernel's arguments in constant memory even if they are indexed. Older cards copy them.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define PRECISE_GRID_CONSTANT
#else
#define PRECISE_GRID_CONSTANT __grid_constant__
#endif

namespace precise::cuda {

// Of the current device, which each op's layout.cpp has set to the tensors'.
cudaStream_t current_stream();
int major_compute_capability();

// Throws unless `status` is a success.
void check(cudaError_t status);

}  // namespace precise::cuda
