// What the rotary kernels are given. Within a row, every operand has stride 1.
#pragma once

#include "kernel/rounding.h"
#include "kernel/rows.h"
#include "kernel/table.h"
#include "ops/rotary/formula.h"

namespace precise {

struct RotaryArgs {
  enum Operand { kOut, kX, kCos, kSin, kOperands };

  Rows<kOperands> rows;  // not empty
  int64_t features;      // positive
  int64_t pairs;
  bool interleaved;
  bool inverse;  // negate sin
  AnyOutput out;
  AnyInput x;
  AnyInput cos;  // the tables' dtype is that of the arithmetic; neither x nor out is wider
  AnyInput sin;
};

struct RotaryTableGradArgs {
  enum Operand { kGrad, kX, kOperands };

  Rows<kOperands> kept;    // dimensions along which a table varies; not empty
  Rows<kOperands> summed;  // the others; not empty
  int64_t pairs;           // positive
  bool interleaved;
  AnyInput grad;
  AnyInput x;
  // The summed rows are cut into slots of this many, so that a small table still makes parallel
  // work.
  int64_t slot_rows;
  double* grad_cos;  // dense [slots, kept.count(), pairs]
  double* grad_sin;

  PRECISE_INLINE int64_t result_rows() const {
    return ceil_div(summed.count(), slot_rows) * kept.count();
  }

  // Calls `f(offsets, count)` for each run of terms of one row of the results. Within a run they
  // lie `summed.dims[0].strides` apart.
  template <class F>
  PRECISE_INLINE void for_each_run(int64_t row, const F& f) const {
    const auto base = kept.offsets(row % kept.count());
    const int64_t begin = row / kept.count() * slot_rows;
    const int64_t rest = summed.count() - begin;
    summed.for_each_run(
        begin, begin + (rest < slot_rows ? rest : slot_rows), [&](const auto& at, int64_t count) {
          f(Rows<kOperands>::Offsets{base[kGrad] + at[kGrad], base[kX] + at[kX]}, count);
        });
  }

  // Calls `f(row of grad, row of x)` for each of those terms.
  template <class F>
  PRECISE_INLINE void for_each_term(int64_t row, const F& f) const {
    const auto& strides = summed.dims[0].strides;
    for_each_run(row, [&](const auto& at, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        f(grad + at[kGrad] + i * strides[kGrad], x + at[kX] + i * strides[kX]);
      }
    });
  }
};

struct RotaryKernels {
  void (*rotate)(const RotaryArgs&);
  void (*table_grads)(const RotaryTableGradArgs&);
};

PRECISE_DECLARE_KERNELS(RotaryKernels, rotary_kernels)

}  // namespace precise
