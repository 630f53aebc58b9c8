// Converting an array on one thread, with a single rounding.
#pragma once

#include "kernel/cpu/loop.h"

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

}  // namespace precise::cpu::PRECISE_ISA
