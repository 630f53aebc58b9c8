// What the CPU kernels of linear are given. Everything else runs on torch's BLAS.
#pragma once

#include "kernel/rounding.h"
#include "kernel/rows.h"
#include "kernel/table.h"

namespace precise {

template <class Data>
struct StridedMatrix {
  Data data;
  int64_t row_stride;
  int64_t column_stride;
};

// out = a b + bias, summed in float32. `a` is small and `b` has 16 bits.
struct FewRowsArgs {
  int64_t rows;  // all three are positive
  int64_t columns;
  int64_t depth;
  StridedMatrix<AnyInput> a;     // [rows, depth], with a column stride of 1
  StridedMatrix<AnyInput> b;     // [depth, columns], with either stride 1
  StridedMatrix<AnyInput> bias;  // [rows, columns]; may be null
  StridedMatrix<AnyOutput> out;
};

// A cast between arrays whose rows are dense but may lie apart.
struct CastRowsArgs {
  enum Operand { kOut, kX, kOperands };

  Rows<kOperands> rows;
  int64_t columns;
  AnyInput x;
  AnyOutput out;
};

struct LinearCpuKernels {
  void (*multiply_few_rows)(const FewRowsArgs&);
  void (*cast_rows)(const CastRowsArgs&);  // on the calling thread
};

namespace cpu {
PRECISE_DECLARE_CPU_KERNELS(LinearCpuKernels, linear_kernels)
}

}  // namespace precise
