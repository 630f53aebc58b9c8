// The one place where the CUDA kernels meet torch's runtime.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

namespace precise::cuda {

// Launches on the current stream of the current device, which layout/ has set to the tensors'.
template <class Args, cudaError_t (*kLaunch)(const Args&, cudaStream_t)>
void on_current_stream(const Args& args) {
  C10_CUDA_CHECK(kLaunch(args, c10::cuda::getCurrentCUDAStream()));
}

}  // namespace precise::cuda
