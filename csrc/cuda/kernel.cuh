// What all kernels share: wide memory access, shared memory, warp sums and the launch itself.
#pragma once

#include <array>
#include <limits>

#include "cuda/plan.h"
#include "math/cast.h"

namespace precise::cuda {

template <class T>
inline constexpr int kPackLanes = kPackBytes / sizeof(T);

// N consecutive elements, held as the words that memory moves. Lanes are taken apart only where
// they are used, so that a thread can have several loads in flight before it waits for one.
template <class T, int N = kPackLanes<T>>
struct Pack {
  using Lanes = std::array<T, N>;
  using Word = std::conditional_t<
      sizeof(Lanes) % 16 == 0,
      uint4,
      std::conditional_t<sizeof(Lanes) == 8, uint2, unsigned>>;
  static constexpr int kWords = sizeof(Lanes) / sizeof(Word);

  Word words[kWords];

  __device__ __forceinline__ static Pack of(const Lanes& lanes) {
    return bits_as<Pack>(lanes);
  }

  __device__ __forceinline__ static Pack filled(T value) {
    Lanes lanes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      lanes[i] = value;
    }
    return of(lanes);
  }

  // `from` is aligned to a Word.
  __device__ __forceinline__ static Pack load(const T* from) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      pack.words[i] = __ldg(reinterpret_cast<const Word*>(from) + i);
    }
    return pack;
  }

  __device__ __forceinline__ void store(T* to) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      __stwb(reinterpret_cast<Word*>(to) + i, words[i]);
    }
  }

  __device__ __forceinline__ Lanes lanes() const {
    return bits_as<Lanes>(*this);
  }
};

// The lanes [first, last) of the N-lane pack at `offset`. It is moved with one wide access if it is
// whole and the arrays are `aligned`, else lane by lane.
template <int N>
struct Span {
  int64_t offset;
  int first;
  int last;

  __device__ __forceinline__ bool is_wide(bool aligned) const {
    return aligned && first == 0 && last == N;
  }

  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const T* array, bool aligned, T padding) const {
    if (is_wide(aligned)) {
      return Pack<T, N>::load(array + offset);
    }
    std::array<T, N> lanes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      lanes[i] = first <= i && i < last ? array[offset + i] : padding;
    }
    return Pack<T, N>::of(lanes);
  }

  template <class T>
  __device__ __forceinline__ void store(
      T* array, bool aligned, const std::array<T, N>& lanes) const {
    if (is_wide(aligned)) {
      Pack<T, N>::of(lanes).store(array + offset);
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (first <= i && i < last) {
        array[offset + i] = lanes[i];
      }
    }
  }
};

// `count` limited to [0, limit].
__device__ __forceinline__ int clamp_count(int64_t count, int limit) {
  return count < 0 ? 0 : count < limit ? static_cast<int>(count) : limit;
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

extern __shared__ uint4 dynamic_shared_memory[];

template <class T>
__device__ __forceinline__ T* shared_memory() {
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

// The sum over each aligned group of `width` lanes, a power of two. The whole warp must call it.
__device__ __forceinline__ double group_sum(double value, int width) {
  for (int distance = width / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  }
  return value;
}

template <class... Parameters, class... Arguments>
[[nodiscard]] cudaError_t launch(
    void (*kernel)(Parameters...),
    const Launch& shape,
    cudaStream_t stream,
    const Arguments&... arguments) {
  if (shape.blocks > std::numeric_limits<int32_t>::max()) {
    return cudaErrorInvalidConfiguration;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace precise::cuda
