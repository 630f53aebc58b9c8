// What all kernels share: wide memory access, shared memory and the launch itself.
#pragma once

#include <array>
#include <limits>

#include "kernel/cuda/plan.h"
#include "kernel/rounding.h"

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

  // `from` is aligned to a Word. The read-only cache does not see a kernel's own stores, so only a
  // pointer to const goes through it.
  template <class Element>
  __device__ __forceinline__ static Pack load(Element* from) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const Word* word = reinterpret_cast<const Word*>(from) + i;
      pack.words[i] = std::is_const_v<Element> ? __ldg(word) : __ldca(word);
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

  template <class Element, class T = std::remove_const_t<Element>>
  __device__ __forceinline__ Pack<T, N> load(Element* array, bool aligned, T padding = {}) const {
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

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Launch& shape, const Arguments&... arguments) {
  if (shape.blocks > std::numeric_limits<int32_t>::max()) {
    check(cudaErrorInvalidConfiguration);
    return;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = current_stream();
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace precise::cuda
