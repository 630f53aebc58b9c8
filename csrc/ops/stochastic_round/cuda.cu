#include "kernel/cuda/map.cuh"
#include "ops/stochastic_round/args.h"

namespace precise::cuda {
namespace {

template <class From, class To>
__global__ void __launch_bounds__(kMaxThreads, /*minBlocksPerMultiprocessor=*/2)
    stochastic_round_kernel(const ElementMap<From, To> map, const int64_t* seed) {
  const NoiseKey key = NoiseKey().with(*seed);
  map.run([key](From x, int64_t i) {
    return from_upper_half<To>(stochastic_round_bits<ScalarCodes<To>>(
        before_stochastic_round(x), key, static_cast<uint32_t>(i)));
  });
}

void stochastic_round(const StochasticRoundArgs& args) {
  visit(args.x.dtype, [&](auto from) {
    visit_narrow(args.out.dtype, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      const ElementMap<From, To> map(args.x.as<From>(), args.out.as<To>(), args.size);
      launch(stochastic_round_kernel<From, To>, map.shape(), map, args.seed);
    });
  });
}

}  // namespace

const StochasticRoundKernels stochastic_round_kernels{stochastic_round};

}  // namespace precise::cuda
