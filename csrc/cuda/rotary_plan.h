// How a rotary call is spread over threads.
#pragma once

#include <algorithm>

#include "args/rotary.h"
#include "cuda/plan.h"

namespace precise::cuda {

// Float64 tables are four times the size of the 16-bit row that they turn. So a thread keeps its
// part of them in registers for up to this many rows that share it, which are usually heads.
inline constexpr int kRotaryRowsPerThread = 4;

// A thread takes one *chunk* of those rows: two packs that turn, or one that passes through.
struct RotaryPackPlan {
  int64_t turning_chunks;
  int64_t chunks;
  // Threads along rows.dims[0], and the rows of it that each takes.
  int64_t groups;
  int group_rows;
  int64_t threads;
};

inline Launch one_thread_each(int64_t count) {
  return {ceil_div(count, kMaxThreads), kMaxThreads, 0};
}

// Whether x and out have one dtype, and every row can be moved in aligned packs.
inline bool rotary_fits_packs(const RotaryArgs& args) {
  const int64_t lanes = kPackBytes / size_of(args.x.dtype);
  const int64_t table_lanes = kPackBytes / size_of(args.cos.dtype);
  bool fits = args.x.dtype == args.out.dtype && args.pairs % lanes == 0 &&
              args.features % lanes == 0 && is_aligned(args.x.data) && is_aligned(args.out.data) &&
              is_aligned(args.cos.data) && is_aligned(args.sin.data);
  for (int d = 0; d < args.rows.rank; ++d) {
    const auto& strides = args.rows.dims[d].strides;
    fits &= strides[RotaryArgs::kX] % lanes == 0 && strides[RotaryArgs::kOut] % lanes == 0 &&
            strides[RotaryArgs::kCos] % table_lanes == 0 &&
            strides[RotaryArgs::kSin] % table_lanes == 0;
  }
  return fits;
}

// Moves the longest dimension along which the tables repeat, if any, to the front of `args.rows`.
inline RotaryPackPlan plan_rotary_packs(RotaryArgs& args) {
  const auto repeats = [](const auto& dim) {
    return dim.strides[RotaryArgs::kCos] == 0 && dim.strides[RotaryArgs::kSin] == 0 ? dim.size : 1;
  };
  const auto dims = args.rows.dims.begin();
  const auto longest = std::max_element(
      dims, dims + args.rows.rank,
      [&](const auto& a, const auto& b) { return repeats(a) < repeats(b); });
  std::rotate(dims, longest, longest + 1);

  const int64_t lanes = kPackBytes / size_of(args.x.dtype);
  RotaryPackPlan plan{};
  plan.turning_chunks = args.pairs / lanes;
  plan.chunks = (args.features - args.pairs) / lanes;
  plan.group_rows = repeats(*dims) > 1 ? kRotaryRowsPerThread : 1;
  plan.groups = ceil_div(dims->size, plan.group_rows);
  plan.threads = args.rows.count() / dims->size * plan.groups * plan.chunks;
  return plan;
}

}  // namespace precise::cuda
