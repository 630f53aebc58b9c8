// A strided walk over the leading dimensions of several arrays at once.
#pragma once

#include <array>

#include "kernel/dtype.h"

namespace precise {

inline constexpr int kMaxRowRank = 8;

template <int kOperands>
struct Rows {
  using Offsets = std::array<int64_t, kOperands>;

  struct Dimension {
    int64_t size;
    Offsets strides;  // in elements
  };

  int rank;                                 // at least 1
  std::array<Dimension, kMaxRowRank> dims;  // innermost first

  PRECISE_INLINE int64_t count() const {
    int64_t count = 1;
    for (int d = 0; d < rank; ++d) {
      count *= dims[d].size;
    }
    return count;
  }

  // Where each operand's `index`-th row starts, counting over the dimensions from `first` on.
  PRECISE_INLINE Offsets offsets(int64_t index, int first = 0) const {
    Offsets offsets{};
    for (int d = first; d < rank; ++d) {
      const int64_t rest = d + 1 < rank ? index / dims[d].size : 0;
      for (int k = 0; k < kOperands; ++k) {
        offsets[k] += (index - rest * dims[d].size) * dims[d].strides[k];
      }
      index = rest;
    }
    return offsets;
  }

  // Calls `f(offsets of the first, count)` for each run of the rows in [begin, end) that lies along
  // the innermost dimension.
  template <class F>
  PRECISE_INLINE void for_each_run(int64_t begin, int64_t end, const F& f) const {
    for (int64_t row = begin; row < end;) {
      const int64_t rest = dims[0].size - row % dims[0].size;
      const int64_t count = rest < end - row ? rest : end - row;
      f(offsets(row), count);
      row += count;
    }
  }

  // Calls `f(offsets)` for each of those rows. Divides only where a run starts.
  template <class F>
  PRECISE_INLINE void for_each(int64_t begin, int64_t end, const F& f) const {
    for_each_run(begin, end, [&](Offsets at, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        f(at);
        for (int k = 0; k < kOperands; ++k) {
          at[k] += dims[0].strides[k];
        }
      }
    });
  }
};

}  // namespace precise
