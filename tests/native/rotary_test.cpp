#include "backends.h"
#include "ops/rotary/args.h"

namespace {

// x is [positions, heads, features], and the tables are [positions, 1, pairs].
struct Shape {
  int64_t positions, heads, features, pairs;

  RotaryArgs rotation(
      bool interleaved, AnyOutput out, AnyInput x, AnyInput cos, AnyInput sin) const {
    const int64_t step = heads * features;
    const Rows<4> rows{
        2, {{{heads, {features, features, 0, 0}}, {positions, {step, step, pairs, pairs}}}}};
    return {rows, features, pairs, interleaved, false, out, x, cos, sin};
  }

  RotaryTableGradArgs table_grads(
      bool interleaved, AnyInput grad, AnyInput x, double* grad_cos, double* grad_sin) const {
    const Rows<2> kept{1, {{{positions, {heads * features, heads * features}}}}};
    const Rows<2> summed{1, {{{heads, {features, features}}}}};
    return {kept, summed, pairs, interleaved, grad, x, heads, grad_cos, grad_sin};
  }
};

// With exact values, results are compared with the scalar formulas.
template <Values kValues>
Bits test_rotation(const RotaryKernels& kernels) {
  const int64_t heads = pick({1, 3, 4, 9}), positions = pick({1, 5}),
                pairs = pick({1, 5, 8, 16, 19, 36, 64});
  const int64_t features = 2 * pairs + pick({0, 0, 3, 16});
  const int64_t size = positions * heads * features, entries = positions * pairs;
  const Shape shape{positions, heads, features, pairs};
  const bool interleaved = engine() % 2;
  const Dtype dtype = any_dtype(), out_dtype = pick({dtype, dtype, dtype, any_dtype()});
  const bool wide = dtype == Dtype::kDouble || out_dtype == Dtype::kDouble || engine() % 2;
  const Dtype table_dtype = wide ? Dtype::kDouble : Dtype::kFloat;
  const Array x(size, dtype, kValues), y(size, out_dtype), cos(entries, table_dtype, kValues),
      sin(entries, table_dtype, kValues), grad_cos(entries, Dtype::kDouble),
      grad_sin(entries, Dtype::kDouble);
  kernels.rotate(shape.rotation(interleaved, y.out, x.in, cos.in, sin.in));
  kernels.table_grads(shape.table_grads(
      interleaved, y.in, x.in, grad_cos.out.as<double>(), grad_sin.out.as<double>()));
  if (kValues == Values::kAwkward) {
    return bits_of(y);
  }

  for (int64_t t = 0; t < entries; ++t) {
    const Pair<int64_t> at = rotary_features(t % pairs, pairs, interleaved);
    Pair<double> sums{};
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t row = (t / pairs * heads + head) * features, a = row + at.a, b = row + at.b;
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
  return {};
}

// Looks at the last pair of the last row.
void test_offsets(int64_t positions, int64_t heads, int64_t pairs) {
  context =
      "huge offsets, " + std::to_string(heads) + " heads, " + std::to_string(pairs) + " pairs";
  const Shape shape{positions, heads, 2 * pairs, pairs};
  const int64_t size = positions * heads * 2 * pairs, entries = positions * pairs;
  const HugeArray<BFloat16> x(size, 0), out(size, -1);
  const HugeArray<double> cos(entries, 0.5), sin(entries, 0.25);
  x.end()[-1] = 2;
  x.end()[-1 - pairs] = 1;
  cuda::rotary_kernels.rotate(shape.rotation(false, out.out, x.in, cos.in, sin.in));
  check(out.ends_in(1.25, 1), "rotary");
  if (heads < kTail) {  // one thread sums over all of them
    cuda::rotary_kernels.table_grads(shape.table_grads(false, x.in, x.in, cos.data, sin.data));
    check(cos.ends_in(5, 1) && sin.ends_in(0, 1), "rotary's table gradients");
  }
}

}  // namespace

int main() {
  test_each(ALL_BACKENDS(rotary_kernels), 200, test_rotation<Values::kExact>);
  test_each(ALL_BACKENDS(rotary_kernels), 100, test_rotation<Values::kAwkward>);
  abridge_launches();
  for (const int64_t odd : {0, 1}) {  // in packs, and with the general kernels
    test_offsets(kHuge / 8, 2, 8 + odd);
    test_offsets(1, kHuge / 8, 8 + odd);
    test_offsets(1, 2, kHuge + odd);
  }
}
