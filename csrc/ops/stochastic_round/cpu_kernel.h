// The stochastic_round kernel. See Note [One source, many instruction sets].
#pragma once

#include "kernel/cpu/codes.h"
#include "ops/stochastic_round/args.h"

namespace precise::cpu::PRECISE_ISA {

template <class From, class To>
void round_stochastically(const StochasticRoundArgs& args, int64_t begin, int64_t end) {
  const NoiseKey key = NoiseKey().with(*args.seed);
  const From* x = args.x.as<From>() + begin;
  To* out = args.out.as<To>() + begin;
  for_each_block(end - begin, [=](int64_t i, auto access) PRECISE_INLINE_LAMBDA {
    prefetch(x + i, kPrefetchBytes);
    const auto block = access.template load<Order::kEvenOdd>(x + i);
    const auto lanes = bits_as<std::array<opmath_t<From>, kBlockSize>>(block);
    std::array<float, kBlockSize> floats;
    for (int lane = 0; lane < kBlockSize; ++lane) {
      floats[lane] = before_stochastic_round(lanes[lane]);
    }
    UpperHalves rounded;
    for (int v = 0; v < 2; ++v) {
      rounded[v] = stochastic_round_bits<VectorCodes<To>>(
          bits_as<Block<float>>(floats)[v], key, even_odd_indices(begin + i, v));
    }
    store_upper_halves(access, out, i, rounded);
  });
}

inline void stochastic_round(const StochasticRoundArgs& args) {
  const auto kernel = visit(args.x.dtype, [&](auto from) {
    return visit_narrow(
        args.out.dtype, [](auto to) { return round_stochastically<decltype(from), decltype(to)>; });
  });
  parallel_for(
      args.size, kGrainSize, [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
}

const StochasticRoundKernels stochastic_round_kernels{stochastic_round};

}  // namespace precise::cpu::PRECISE_ISA
