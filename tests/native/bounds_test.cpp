// Runs every kernel on arrays that end where their allocation does, so that the sanitizers see any
// stray access. Results are compared with the scalar formulas; tests/ops holds the real oracle.
#include <cmath>
#include <memory>
#include <random>

#include "backends.h"
#include "check.h"
#include "emulator.h"

namespace {

using namespace precise;

std::mt19937 engine;

template <class T>
T pick(std::initializer_list<T> options) {
  return options.begin()[engine() % options.size()];
}

Dtype any_dtype() {
  return pick({Dtype::kHalf, Dtype::kBFloat16, Dtype::kFloat, Dtype::kDouble});
}

// Small multiples of 1/4, so that arithmetic on them is exact in any order. Sometimes misaligned.
class Array {
 public:
  Array(int64_t size, Dtype dtype) {
    const int64_t skipped = engine() % 8 == 0;
    bytes_.reset(static_cast<char*>(operator new((skipped + size) * size_of(dtype), kAlignment)));
    out = AnyOutput{bytes_.get(), dtype} + skipped;
    in = {out.data, dtype};
    for (int64_t i = 0; i < size; ++i) {
      out.store(i, static_cast<int>(engine() % 17 - 8) / 4.0f);
    }
  }

  double operator[](int64_t i) const {
    return in.load<double>(i);
  }

  bool holds(int64_t i, double value) const {
    return visit(in.dtype, [&](auto type) {
      return (*this)[i] == round_to<double>(round_to<decltype(type)>(value));
    });
  }

  AnyInput in;
  AnyOutput out;

 private:
  static constexpr std::align_val_t kAlignment{64};  // as torch's allocator gives

  struct Free {
    void operator()(char* bytes) const {
      operator delete(bytes, kAlignment);
    }
  };

  std::unique_ptr<char, Free> bytes_;
};

void test_cast(const Backend& backend) {
  const int64_t size = pick({1, 3, 8, 33, 100, 4097});
  const Array x(size, any_dtype()), out(size, any_dtype());
  backend.cast.cast({x.in, out.out, size});
  for (int64_t i = 0; i < size; ++i) {
    check(out[i] == x[i], "cast");
  }
}

void test_srelu(const Backend& backend) {
  SreluShape shape;
  do {
    shape = {
        pick({1, 2, 9, 70, 300}), pick({1, 2, 3, 8, 43, 1100}),
        pick({1, 1, 2, 7, 49, 64, 255, 257, 1000, 70001})};
  } while (shape.size() > 150000);
  const Dtype dtype = any_dtype();
  const bool uniform = engine() % 4 == 0;
  const int64_t size = shape.size();
  const Array x(size, dtype), grad(uniform ? 1 : size, dtype), y(size, dtype), grad_x(size, dtype),
      only_x(size, dtype);
  SreluArgs args{shape, x.in, {}, y.out.data, nullptr, false, {}, nullptr};
  std::vector<Array> parameters, grads;
  for (int k = 0; k < kSreluParameters; ++k) {
    const bool per_channel = engine() % 4 != 0;
    args.parameters[k] = {
        parameters.emplace_back(per_channel ? shape.channels : 1, any_dtype()).in, per_channel};
    args.parameter_grads[k] = grads.emplace_back(shape.channels, any_dtype()).out;
  }
  backend.srelu.forward(args);
  args.grad = grad.in.data;
  args.uniform_grad = uniform;
  args.out = only_x.out.data;
  backend.srelu.backward(args);
  args.out = engine() % 4 ? grad_x.out.data : nullptr;
  std::vector<double> scratch(backend.srelu.scratch_size(args), NAN);
  args.scratch = scratch.data();
  backend.srelu.backward(args);

  for (int64_t channel = 0; channel < shape.channels; ++channel) {
    PerParameter<double> p, sums{};
    for (int k = 0; k < kSreluParameters; ++k) {
      p[k] = args.parameter<double>(k, channel);
    }
    for (int64_t n = 0; n < shape.outer * shape.inner; ++n) {
      const int64_t i =
          (n / shape.inner * shape.channels + channel) * shape.inner + n % shape.inner;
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
}

void test_rotary(const Backend& backend) {
  const int64_t heads = pick({1, 3, 4, 9}), positions = pick({1, 5}),
                pairs = pick({1, 5, 8, 16, 19, 40, 64});
  const int64_t features = 2 * pairs + pick({0, 0, 3, 16});
  const int64_t size = positions * heads * features;
  const bool interleaved = engine() % 2;
  const Dtype dtype = any_dtype(), out_dtype = pick({dtype, dtype, dtype, any_dtype()});
  const bool wide = dtype == Dtype::kDouble || out_dtype == Dtype::kDouble || engine() % 2;
  const Dtype table_dtype = wide ? Dtype::kDouble : Dtype::kFloat;
  const Array x(size, dtype), y(size, out_dtype), cos(positions * pairs, table_dtype),
      sin(positions * pairs, table_dtype);
  const int64_t step = heads * features;
  backend.rotary.rotate(
      {{2, {{{heads, {features, features, 0, 0}}, {positions, {step, step, pairs, pairs}}}}},
       features,
       pairs,
       interleaved,
       false,
       y.out,
       x.in,
       cos.in,
       sin.in});
  std::vector<double> grad_cos(positions * pairs, NAN), grad_sin(grad_cos);
  backend.rotary.table_grads(
      {{1, {{{positions, {step, step}}}}},
       {1, {{{heads, {features, features}}}}},
       pairs,
       interleaved,
       y.in,
       x.in,
       heads,
       grad_cos.data(),
       grad_sin.data()});

  for (int64_t t = 0; t < positions * pairs; ++t) {
    const Pair<int64_t> at = rotary_features(t % pairs, pairs, interleaved);
    Pair<double> sums{};
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t row = t / pairs * step + head * features, a = row + at.a, b = row + at.b;
      const auto turned = rotate<double>({x[a], x[b]}, cos[t], sin[t]);
      check(y.holds(a, turned.a) && y.holds(b, turned.b), "rotary");
      const auto terms = rotary_table_terms<double>({y[a], y[b]}, {x[a], x[b]});
      sums = {sums.a + terms.a, sums.b + terms.b};
    }
    check(grad_cos[t] == sums.a && grad_sin[t] == sums.b, "rotary's table gradients");
  }
  for (int64_t i = 0; i < size; ++i) {
    check(i % features < 2 * pairs || y[i] == x[i], "rotary's other features");
  }
}

}  // namespace

int main() {
  std::vector<Backend> backends = cpu_backends();
  backends.insert(backends.begin(), emulated_cuda());
  for (const Backend& backend : backends) {
    for (int seed = 0; seed < 200; ++seed) {
      context = std::string(backend.name) + ", seed " + std::to_string(seed);
      engine.seed(seed);
      emulator::settings.order = emulator::Order{seed % 3};
      test_cast(backend);
      test_srelu(backend);
      test_rotary(backend);
    }
    std::printf("%s passed\n", backend.name);
  }
}
