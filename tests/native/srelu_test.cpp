#include <numeric>

#include "backends.h"
#include "ops/srelu/cuda_plan.h"

namespace {

SreluShape any_shape(int64_t most) {
  while (true) {
    const SreluShape shape{
        pick({1, 2, 9, 70, 300}), pick({1, 2, 3, 8, 43, 1100}),
        pick({1, 1, 2, 7, 49, 64, 255, 257, 1000, 70001})};
    if (shape.size() <= most) {
      return shape;
    }
  }
}

// Results are compared with the scalar formulas; tests/ops holds the real oracle.
Bits test_bounds(const SreluKernels& kernels) {
  const SreluShape shape = any_shape(engine() % 16 == 0 ? 150000 : 8000);
  const Dtype dtype = any_dtype();
  const bool uniform = engine() % 4 == 0;
  const int64_t samples = shape.size() > 8000 ? 1 : pick({1, 1, 3});
  const int64_t size = samples * shape.size(), channels = samples * shape.channels;
  const Array x(size, dtype), grad(uniform ? 1 : size, dtype), y(size, dtype), grad_x(size, dtype),
      only_x(size, dtype);
  SreluArgs args{shape, x.in, {}, y.out.data, nullptr, false, {}, nullptr, samples};
  std::vector<Array> parameters, grads;
  for (int k = 0; k < kSreluParameters; ++k) {
    const bool per_channel = engine() % 4 != 0;
    args.parameters[k] = {
        parameters.emplace_back(per_channel ? channels : 1, any_dtype()).in, per_channel};
    args.parameter_grads[k] = grads.emplace_back(channels, any_dtype()).out;
  }
  kernels.forward(args);
  args.grad = grad.in.data;
  args.uniform_grad = uniform;
  args.out = only_x.out.data;
  kernels.backward(args);
  args.out = engine() % 4 ? grad_x.out.data : nullptr;
  std::vector<double> scratch(kernels.scratch_size(args), NAN);
  args.scratch = scratch.data();
  kernels.backward(args);

  for (int64_t channel = 0; channel < channels; ++channel) {
    PerParameter<double> p, sums{};
    for (int k = 0; k < kSreluParameters; ++k) {
      p[k] = args.parameter<double>(k, channel);
    }
    const int64_t first =
        channel / shape.channels * shape.size() + channel % shape.channels * shape.inner;
    for (int64_t n = 0; n < shape.outer * shape.inner; ++n) {
      const int64_t i = first + n / shape.inner * shape.channels * shape.inner + n % shape.inner;
      const double g = grad[uniform ? 0 : i];
      check(y.holds(i, srelu_value(x[i], p)), "srelu");
      check(only_x.holds(i, g * srelu_slope(x[i], p)), "srelu's input gradient alone");
      check(!args.out || grad_x[i] == only_x[i], "srelu's input gradient");
      srelu_accumulate(g, x[i], p, sums);
    }
    for (int k = 0; k < kSreluParameters; ++k) {
      check(
          grads[k].holds(channel, srelu_parameter_grad(k, sums[k], p[srelu_alpha_of(k)])),
          "srelu's parameter gradient");
    }
  }
  return {};
}

Bits test_rounding(const SreluKernels& kernels) {
  const SreluShape shape = any_shape(3000);
  const Dtype dtype = any_dtype();
  const Array x(shape.size(), dtype, Values::kAwkward), grad(shape.size(), dtype, Values::kAwkward),
      parameters(kSreluParameters * shape.channels, Dtype::kFloat, Values::kAwkward),
      y(shape.size(), dtype), grad_x(shape.size(), dtype);
  SreluArgs args{shape, x.in, {}, y.out.data, grad.in.data, false, {}, nullptr};
  for (int k = 0; k < kSreluParameters; ++k) {
    args.parameters[k] = {parameters.in + k * shape.channels, true};
  }
  kernels.forward(args);
  args.out = grad_x.out.data;
  kernels.backward(args);
  return bits_of(y, grad_x);
}

void test_offsets(SreluShape shape, int64_t samples = 1) {
  context = "huge offsets, " + std::to_string(shape.channels) + " channels";
  const int64_t size = samples * shape.size(), channels = samples * shape.channels;
  const HugeArray<BFloat16> x(size, 2), out(size, -1);
  const float values[] = {-1, 1, 0.25};
  const HugeArray<float> alpha_r(channels, 0.5);
  SreluArgs args{shape, x.in, {}, out.data, x.data, false, {}, nullptr, samples};
  for (int k = 0; k < kAlphaR; ++k) {
    args.parameters[k] = {{values + k, Dtype::kFloat}, false};
  }
  args.parameters[kAlphaR] = {alpha_r.in, true};
  cuda::srelu_kernels.forward(args);
  check(out.ends_in(1.5), "srelu");

  const HugeArray<double> scratch(cuda::srelu_kernels.scratch_size(args), 0), sums(channels, 0);
  // Large inputs have the longest sums. See Note [Accuracy of the parameter gradients].
  check(cuda::plan_srelu(args, true).packs_per_thread <= kMaxNarrowTerms, "short float32 sums");
  args.scratch = scratch.data;
  args.parameter_grads[kAlphaR] = sums.out;
  cuda::srelu_kernels.backward(args);
  check(out.ends_in(1), "srelu's input gradient");
  check(
      std::accumulate(sums.end() - std::min(channels, kTail), sums.end(), 0.0) == 2 * kTail,
      "srelu's parameter gradient");
}

}  // namespace

int main() {
  test_each(ALL_BACKENDS(srelu_kernels), 150, test_bounds);
  test_each(ALL_BACKENDS(srelu_kernels), 60, test_rounding);
  abridge_launches();
  constexpr int64_t kLarge = (int64_t{1} << 32) + 4096;  // fewer slots to add up than kHuge
  test_offsets({1, 1, kHuge});
  test_offsets({kLarge / 4096, 4, 1024});
  test_offsets({2, 2, kLarge / 2});
  test_offsets({kHuge / 8, 8, 1});
  test_offsets({kLarge / 64, 64, 1});
  test_offsets({kLarge / 147 + 9, 3, 49});
  test_offsets({2, kLarge, 1});
  test_offsets({2, 64, 1}, kLarge / 64);
  test_offsets({2, 2, 512}, kLarge / 1024);
}
