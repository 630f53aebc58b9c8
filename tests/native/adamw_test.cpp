#include <deque>

#include "backends.h"
#include "ops/adamw/args.h"

namespace {

constexpr AdamwOptions kOptions{0.9, 0.999, 1e-8, 0.01, /*maximize=*/false, /*seed=*/7};
constexpr float kStep = 3;

Bits test_step(const AdamwKernels& kernels) {
  const AdamwDtypes dtypes{narrow_dtype(), engine() % 2 == 0, engine() % 2 == 0};
  const Dtype moments = dtypes.wide_moments ? Dtype::kFloat : Dtype::kBFloat16;
  const bool amsgrad = engine() % 2;
  const Values values = pick({Values::kExact, Values::kAwkward});
  std::deque<Array> arrays;
  std::vector<AdamwTensor> tensors;
  for (int64_t id = 0, count = pick({1, 1, 2, 5, 5, 5, 5, 47}); id < count; ++id) {
    const int64_t size = pick({1, 7, 8, 33, 100, count < 3 ? 8200 : 257});
    const auto add = [&](Dtype dtype) { return arrays.emplace_back(size, dtype, values).out.data; };
    tensors.push_back(
        {add(dtypes.param), add(dtypes.wide_grad ? Dtype::kFloat : dtypes.param),
         static_cast<int16_t*>(add(Dtype::kHalf)), add(moments), add(moments),
         amsgrad ? add(moments) : nullptr, &kStep, size, id, static_cast<uint32_t>(engine())});
  }
  kernels.step(
      {{kOptions, 0.01, {}, nullptr, nullptr}, dtypes, tensors.data(), int64_t(tensors.size())});
  Bits bits;
  for (const Array& array : arrays) {
    array.append_bits(bits);
  }
  return bits;
}

// The noise repeats after 2^32 elements.
void test_offsets() {
  const auto tail_of = [&](int64_t size) {
    const HugeArray<BFloat16> param(size, 2), grad(size, 0.3), m(size, 1), v(size, 1), top(size, 1);
    const HugeArray<int16_t> remainder(size, 77);
    const AdamwTensor tensor{param.data, grad.data, remainder.data, m.data, v.data,
                             top.data,   &kStep,    size,           0,      0};
    cuda::adamw_kernels.step(
        {{kOptions, 0.5, {}, nullptr, nullptr}, {Dtype::kBFloat16, false, false}, &tensor, 1});
    std::vector<float> tails(remainder.end() - kTail, remainder.end());
    for (const auto* array : {&param, &m, &v, &top}) {
      tails.insert(tails.end(), array->end() - kTail, array->end());
    }
    return tails;
  };
  check(tail_of(kHuge) == tail_of(kTail + (kHuge - kTail) % (int64_t{1} << 32)), "adamw_");
}

}  // namespace

int main() {
  test_each(ALL_BACKENDS(adamw_kernels), 80, test_step);
  abridge_launches();
  test_offsets();
}
