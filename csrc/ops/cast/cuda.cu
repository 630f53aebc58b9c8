#include "kernel/cuda/map.cuh"
#include "ops/cast/args.h"

namespace precise::cuda {
namespace {

template <class From, class To>
__global__ void __launch_bounds__(kMaxThreads, /*minBlocksPerMultiprocessor=*/2)
    cast_kernel(const ElementMap<From, To> map) {
  map.run([](From x, int64_t) { return round_to<To>(x); });
}

void cast(const CastArgs& args) {
  visit(args.x.dtype, [&](auto from) {
    visit(args.out.dtype, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      const ElementMap<From, To> map(args.x.as<From>(), args.out.as<To>(), args.size);
      launch(cast_kernel<From, To>, map.shape(), map);
    });
  });
}

}  // namespace

const CastKernels cast_kernels{cast};

}  // namespace precise::cuda
