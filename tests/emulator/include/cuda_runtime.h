// Stands in for the CUDA runtime's header, so that the kernels compile unchanged for the host.
// It has only what they use. emulator.h says how they are run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorLaunchFailure
};

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// Says what the emulator objected to.
const char* cudaGetErrorString(cudaError_t status);

enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor };

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int /*device*/) {
  *value = 9;
  return cudaSuccess;
}

void __syncthreads(int line = __builtin_LINE());
double __shfl_xor_sync(unsigned mask, double value, int distance, int line = __builtin_LINE());

namespace emulator {
void copy_word(void* to, const void* from, size_t bytes, const void* global);
void load_read_only(void* to, const void* from, size_t bytes);
cudaError_t launch(
    const cudaLaunchConfig_t& config, void* kernel, const std::function<void()>& thread);
}  // namespace emulator

template <class Word>
Word __ldg(const Word* from) {
  Word word;
  emulator::load_read_only(&word, from, sizeof(Word));
  return word;
}

template <class Word>
Word __ldca(const Word* from) {
  Word word;
  emulator::copy_word(&word, from, sizeof(Word), from);
  return word;
}

template <class Word>
void __stwb(Word* to, Word word) {
  emulator::copy_word(to, &word, sizeof(Word), to);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(
    const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... arguments) {
  const std::tuple<Parameters...> copies(arguments...);
  static_assert(sizeof(copies) <= 4096, "a kernel's parameters are limited to 4 KB");
  return emulator::launch(
      *config, reinterpret_cast<void*>(kernel), [&] { std::apply(kernel, copies); });
}
