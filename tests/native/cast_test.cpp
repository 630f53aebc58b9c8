#include "backends.h"
#include "ops/cast/args.h"

namespace {

Bits test_rounding(const CastKernels& kernels) {
  const int64_t size = pick({1, 3, 8, 33, 100, 4097});
  const Array x(size, any_dtype(), Values::kAwkward), out(size, any_dtype());
  kernels.cast({x.in, out.out, size});
  for (int64_t i = 0; i < size; ++i) {
    check(std::isnan(x[i]) ? std::isnan(out[i]) : out.holds(i, x[i]), "cast");
  }
  return bits_of(out);
}

void test_offsets() {
  const HugeArray<BFloat16> x(kHuge, 2);
  const HugeArray<Half> out(kHuge, -1);
  cuda::cast_kernels.cast({x.in, out.out, kHuge});
  check(out.ends_in(2), "cast");
}

}  // namespace

int main() {
  test_each(ALL_BACKENDS(cast_kernels), 200, test_rounding);
  abridge_launches();
  test_offsets();
}
