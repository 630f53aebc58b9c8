// The cast kernel. See Note [One source, many instruction sets].
#pragma once

#include "kernel/cpu/convert.h"
#include "ops/cast/args.h"

namespace precise::cpu::PRECISE_ISA {

inline void cast(const CastArgs& args) {
  parallel_for(args.size, kGrainSize, [&](int64_t begin, int64_t end) {
    cast_serially(args.x + begin, args.out + begin, end - begin);
  });
}

const CastKernels cast_kernels{cast};

}  // namespace precise::cpu::PRECISE_ISA
