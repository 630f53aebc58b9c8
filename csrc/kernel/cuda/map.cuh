// A function of each element of one dense array, written to another.
#pragma once

#include <algorithm>

#include "kernel/cuda/kernel.cuh"

namespace precise::cuda {

template <class From, class To>
struct ElementMap {
  static constexpr int kPacksPerThread = 4;
  // The wider side moves 16 bytes at a time and the narrower one as many elements, so that a warp's
  // accesses are contiguous on both.
  static constexpr int N = std::min(kPackLanes<From>, kPackLanes<To>);

  const From* x;
  To* out;
  int64_t size;
  bool aligned;

  ElementMap(const From* x, To* out, int64_t size)
      : x(x),
        out(out),
        size(size),
        aligned(is_aligned(x, N * sizeof(From)) && is_aligned(out, N * sizeof(To))) {}

  Launch shape() const {
    return {ceil_div(size, kMaxThreads * kPacksPerThread * N), kMaxThreads, 0};
  }

  // This thread's share of `out[i] = f(x[i], i)`.
  template <class F>
  __device__ __forceinline__ void run(const F& f) const {
    const int64_t first_pack = int64_t{blockIdx.x} * kMaxThreads * kPacksPerThread + threadIdx.x;
    Span<N> spans[kPacksPerThread];
    Pack<From, N> packs[kPacksPerThread];
#pragma unroll
    for (int u = 0; u < kPacksPerThread; ++u) {
      const int64_t offset = (first_pack + u * kMaxThreads) * N;
      spans[u] = {offset, 0, clamp_count(size - offset, N)};
    }
    // The usual case has a branch of its own, so that nothing between its loads waits for one.
    if (spans[kPacksPerThread - 1].is_wide(aligned)) {
#pragma unroll
      for (int u = 0; u < kPacksPerThread; ++u) {
        packs[u] = Pack<From, N>::load(x + spans[u].offset);
      }
    } else {
#pragma unroll
      for (int u = 0; u < kPacksPerThread; ++u) {
        packs[u] = spans[u].load(x, aligned);
      }
    }
#pragma unroll
    for (int u = 0; u < kPacksPerThread; ++u) {
      const auto lanes = packs[u].lanes();
      std::array<To, N> results;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        results[i] = f(lanes[i], spans[u].offset + i);
      }
      spans[u].store(out, aligned, results);
    }
  }
};

}  // namespace precise::cuda
