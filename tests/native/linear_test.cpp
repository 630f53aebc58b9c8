// The CPU kernels only. On a GPU, linear runs those of cast around torch's products.
#include "backends.h"
#include "ops/linear/args.h"

namespace {

void check_product(
    const ProductArgs& args, const Array& a, const Array& b, const Array& bias, const Array& out) {
  for (int64_t i = 0; i < args.rows; ++i) {
    for (int64_t j = 0; j < args.columns; ++j) {
      double sum = args.bias.data.data ? bias[j] : 0;
      for (int64_t k = 0; k < args.depth; ++k) {
        sum += a[i * args.a.row_stride + k * args.a.column_stride] *
               b[k * args.b.row_stride + j * args.b.column_stride];
      }
      check(out.holds(i * args.out.row_stride + j * args.out.column_stride, sum), "linear");
    }
  }
}

Bits test_few_rows(const LinearCpuKernels& kernels) {
  const int64_t rows = pick({1, 2, 3, 5, 8}), columns = pick({1, 3, 32, 33, 70, 600}),
                depth = pick({1, 7, 16, 33, 100});
  const Array a(rows * depth, pick({narrow_dtype(), Dtype::kFloat})),
      b(depth * columns, narrow_dtype()), bias(columns, Dtype::kFloat),
      out(rows * columns, pick({narrow_dtype(), Dtype::kFloat}));
  ProductArgs args{
      rows, columns, depth, {a.in, depth, 1}, {b.in, 1, depth}, {}, {out.out, columns, 1}};
  if (engine() % 2) {
    args.b = {b.in, columns, 1};
  }
  if (engine() % 2) {
    args.bias = {bias.in, 0, 1};
  }
  if (engine() % 4 == 0) {
    args.out = {out.out, 1, rows};
  }
  kernels.multiply_few_rows(args);
  check_product(args, a, b, bias, out);
  return {};
}

// Stands in for oneDNN, and reads all that it may read.
void multiply_panel(const PanelProduct& product) {
  const auto parts = [&](uint32_t word) {
    return product.in_pairs
               ? std::array{bits_as<float>(word << 16), bits_as<float>(word & 0xffff0000)}
               : std::array{bits_as<float>(word), 0.0f};
  };
  for (int64_t i = 0; i < product.rows; ++i) {
    for (int64_t j = 0; j < product.columns; ++j) {
      float sum = 0;
      for (int64_t k = 0; k < product.words; ++k) {
        const auto a = parts(product.strip[i * kStripStride + k]);
        const auto b = parts(product.panel[k * kPanelColumns + j]);
        sum += a[0] * b[0] + a[1] * b[1];
      }
      product.sums[i * kPanelColumns + j] = sum;
    }
  }
}

Bits test_panels(const LinearCpuKernels& kernels) {
  if (!kernels.multiply_panels) {
    return {};
  }
  const int64_t rows = pick({1, 16, 49}), columns = pick({1, 16, 70, 520}),
                depth = columns > 100 ? pick({1, 33}) : pick({1, 32, 33, 530});
  const auto dtype = [] { return pick({Dtype::kBFloat16, narrow_dtype(), Dtype::kFloat}); };
  const Array a(rows * depth, dtype()), b(depth * columns, pick({a.in.dtype, dtype()})),
      bias(columns, Dtype::kFloat), out(rows * columns, Dtype::kFloat);
  using Input = StridedMatrix<AnyInput>;
  const ProductArgs args{
      rows,
      columns,
      depth,
      pick({Input{a.in, depth, 1}, Input{a.in, 1, rows}}),
      pick({Input{b.in, columns, 1}, Input{b.in, 1, depth}}),
      pick({Input{bias.in, 0, 1}, Input{}}),
      {out.out, columns, 1}};
  const auto scratch = std::make_unique<PanelScratch>();
  std::memset(scratch.get(), 0xff, sizeof(PanelScratch));  // NaN
  kernels.multiply_panels(args, {multiply_panel, engine() % 4 != 0, scratch.get()});
  check_product(args, a, b, bias, out);
  return {};
}

}  // namespace

int main() {
  test_each(std::vector{CPU_BACKENDS(linear_kernels)}, 150, test_few_rows);
  test_each(std::vector{CPU_BACKENDS(linear_kernels)}, 150, test_panels);
}
