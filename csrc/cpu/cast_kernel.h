// The cast kernel. See Note [One source, many instruction sets].
#pragma once

#include "cpu/cast.h"
#include "cpu/loop.h"

namespace precise::cpu::PRECISE_ISA {

template <class From, class To>
void cast_elements(const From* x, To* out, int64_t size) {
  for_each_overlapping_block(size, [=](int64_t i, auto access) PRECISE_INLINE_LAMBDA {
    prefetch(x + i, kPrefetchBytes);
    prefetch(out + i, kPrefetchBytes);
    access.store(out + i, convert_block<To>(access.load(x + i)));
  });
}

inline void cast_serially(AnyInput x, AnyOutput out, int64_t size) {
  visit(x.dtype, [&](auto from) {
    visit(out.dtype, [&](auto to) {
      cast_elements(x.as<decltype(from)>(), out.as<decltype(to)>(), size);
    });
  });
}

inline void cast(const CastArgs& args) {
  parallel_for(args.size, kGrainSize, [&](int64_t begin, int64_t end) {
    cast_serially(args.x + begin, args.out + begin, end - begin);
  });
}

const CastKernels cast_kernels{cast};

}  // namespace precise::cpu::PRECISE_ISA
