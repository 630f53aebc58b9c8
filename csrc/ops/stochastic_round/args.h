// What a stochastic_round kernel is given.
#pragma once

#include "kernel/rounding.h"
#include "kernel/table.h"
#include "ops/stochastic_round/formula.h"

namespace precise {

struct StochasticRoundArgs {
  AnyInput x;
  AnyOutput out;  // of 16 bits
  int64_t size;   // positive; both arrays are contiguous
  const int64_t* seed;
};

struct StochasticRoundKernels {
  void (*round)(const StochasticRoundArgs&);
};

PRECISE_DECLARE_KERNELS(StochasticRoundKernels, stochastic_round_kernels)

}  // namespace precise
