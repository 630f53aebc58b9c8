// What the rotary kernels are given. Within a row, every operand has stride 1.
#pragma once

#include "args/rows.h"
#include "math/cast.h"
#include "math/rotary.h"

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

  // Calls `f(row of grad, row of x)` for each term of one row of the results.
  template <class F>
  PRECISE_INLINE void for_each_term(int64_t row, const F& f) const {
    const auto base = kept.offsets(row % kept.count());
    const int64_t begin = row / kept.count() * slot_rows;
    const int64_t rest = summed.count() - begin;
    summed.for_each(begin, begin + (rest < slot_rows ? rest : slot_rows), [&](const auto& at) {
      f(grad + base[kGrad] + at[kGrad], x + base[kX] + at[kX]);
    });
  }
};

struct RotaryKernels {
  void (*rotate)(const RotaryArgs&);
  void (*table_grads)(const RotaryTableGradArgs&);
};

}  // namespace precise
