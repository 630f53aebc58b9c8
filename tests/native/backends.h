// Every set of kernels that can run on this machine without torch's runtime.
#pragma once

#include <vector>

#include "ops/cast/args.h"
#include "ops/rotary/args.h"
#include "ops/srelu/args.h"

struct Backend {
  const char* name;
  precise::CastKernels cast;
  precise::SreluKernels srelu;
  precise::RotaryKernels rotary;
};

Backend emulated_cuda();
std::vector<Backend> cpu_backends();
