// What a cast kernel is given.
#pragma once

#include "kernel/rounding.h"
#include "kernel/table.h"

namespace precise {

struct CastArgs {
  AnyInput x;
  AnyOutput out;
  int64_t size;  // positive; both arrays are dense
};

struct CastKernels {
  void (*cast)(const CastArgs&);
};

PRECISE_DECLARE_KERNELS(CastKernels, cast_kernels)

}  // namespace precise
