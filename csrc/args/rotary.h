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
  double* grad_cos;  // dense [kept.count(), pairs]
  double* grad_sin;
};

struct RotaryKernels {
  void (*rotate)(const RotaryArgs&);
  void (*table_grads)(const RotaryTableGradArgs&);
};

}  // namespace precise
