// The one place where the CUDA kernels meet torch's runtime.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "kernel/cuda/runtime.h"

namespace precise::cuda {

cudaStream_t current_stream() {
  return c10::cuda::getCurrentCUDAStream();
}

int major_compute_capability() {
  int device = 0;
  int major = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  return major;
}

void check(cudaError_t status) {
  C10_CUDA_CHECK(status);
}

}  // namespace precise::cuda
