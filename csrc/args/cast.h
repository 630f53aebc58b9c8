// What a cast kernel is given.
#pragma once

#include "math/cast.h"

namespace precise {

struct CastArgs {
  AnyInput x;
  AnyOutput out;
  int64_t size;  // positive; both arrays are dense
};

struct CastKernels {
  void (*cast)(const CastArgs&);
};

}  // namespace precise
