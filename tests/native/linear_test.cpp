// The CPU kernels only. On a GPU, linear runs those of cast around torch's products.
#include "backends.h"
#include "ops/linear/args.h"

namespace {

Bits test_few_rows(const LinearCpuKernels& kernels) {
  const int64_t rows = pick({1, 2, 3, 5, 8}), columns = pick({1, 3, 32, 33, 70, 600}),
                depth = pick({1, 7, 16, 33, 100});
  const Array a(rows * depth, pick({narrow_dtype(), Dtype::kFloat})),
      b(depth * columns, narrow_dtype()), bias(columns, Dtype::kFloat),
      out(rows * columns, pick({narrow_dtype(), Dtype::kFloat}));
  FewRowsArgs args{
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
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      double sum = args.bias.data.data ? bias[j] : 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += a[i * depth + k] * b[k * args.b.row_stride + j * args.b.column_stride];
      }
      check(out.holds(i * args.out.row_stride + j * args.out.column_stride, sum), "linear");
    }
  }
  return {};
}

}  // namespace

int main() {
  test_each(std::vector{CPU_BACKENDS(linear_kernels)}, 150, test_few_rows);
}
