#include "cuda/cast.h"

#include <algorithm>

#include "cuda/kernel.cuh"

namespace precise::cuda {
namespace {

constexpr int kCastPacksPerThread = 4;

// The wider side moves 16 bytes at a time and the narrower one as many elements, so that a warp's
// accesses are contiguous on both.
template <class From, class To>
constexpr int kCastLanes = std::min(kPackLanes<From>, kPackLanes<To>);

template <class From, class To>
__global__ void __launch_bounds__(kMaxThreads)
    cast_kernel(const From* x, To* out, int64_t size, bool aligned) {
  constexpr int N = kCastLanes<From, To>;
  const int64_t first_pack = int64_t{blockIdx.x} * kMaxThreads * kCastPacksPerThread + threadIdx.x;
  Span<N> spans[kCastPacksPerThread];
  Pack<From, N> packs[kCastPacksPerThread];
#pragma unroll
  for (int u = 0; u < kCastPacksPerThread; ++u) {
    const int64_t offset = (first_pack + u * kMaxThreads) * N;
    spans[u] = {offset, 0, clamp_count(size - offset, N)};
    packs[u] = spans[u].load(x, aligned, From{});
  }
#pragma unroll
  for (int u = 0; u < kCastPacksPerThread; ++u) {
    const auto lanes = packs[u].lanes();
    std::array<To, N> rounded;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      rounded[i] = round_to<To>(lanes[i]);
    }
    spans[u].store(out, aligned, rounded);
  }
}

template <class From, class To>
cudaError_t launch_cast(const From* x, To* out, int64_t size, cudaStream_t stream) {
  constexpr int N = kCastLanes<From, To>;
  const bool aligned = is_aligned(x, N * sizeof(From)) && is_aligned(out, N * sizeof(To));
  const Launch shape{ceil_div(size, kMaxThreads * kCastPacksPerThread * N), kMaxThreads, 0};
  return launch(cast_kernel<From, To>, shape, stream, x, out, size, aligned);
}

}  // namespace

cudaError_t cast(const CastArgs& args, cudaStream_t stream) {
  return visit(args.x.dtype, [&](auto from) {
    return visit(args.out.dtype, [&](auto to) {
      return launch_cast(
          args.x.as<decltype(from)>(), args.out.as<decltype(to)>(), args.size, stream);
    });
  });
}

}  // namespace precise::cuda
