#include "backends.h"
#include "ops/stochastic_round/args.h"

namespace {

Bits test_rounding(const StochasticRoundKernels& kernels) {
  const int64_t size = pick({1, 3, 8, 33, 100, 4097}), seed = engine();
  const Array x(size, any_dtype(), Values::kAwkward), out(size, narrow_dtype());
  kernels.round({x.in, out.out, size, &seed});
  return bits_of(out);
}

// The noise repeats after 2^32 elements.
void test_offsets() {
  constexpr int64_t kRest = kHuge % (int64_t{1} << 32), kSeed = 5;
  const auto tail_of = [&](int64_t size) {
    const HugeArray<float> x(size, 1.1);
    const HugeArray<BFloat16> out(size, -1);
    cuda::stochastic_round_kernels.round({x.in, out.out, size, &kSeed});
    return std::vector<float>(out.end() - kTail, out.end());
  };
  check(tail_of(kHuge) == tail_of(kRest), "stochastic_round");
}

}  // namespace

int main() {
  test_each(ALL_BACKENDS(stochastic_round_kernels), 100, test_rounding);
  abridge_launches();
  test_offsets();
}
