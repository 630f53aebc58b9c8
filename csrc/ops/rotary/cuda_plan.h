// How a rotary call is spread over threads.
#pragma once

#include <algorithm>

#include "kernel/cuda/plan.h"
#include "ops/rotary/args.h"

namespace precise::cuda {

// Float64 tables are four times the size of the 16-bit row that they turn. So a thread keeps its
// part of them in registers for up to this many rows that share it, which are usually heads.
inline constexpr int kRotaryRowsPerThread = 4;

// For the tables' gradients, the rows that a thread loads before it uses the first.
inline constexpr int kRotaryTermsInFlight = 2;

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

// Whether each row of operand `k` starts at a multiple of `lanes` elements, or of 16 bytes.
template <int kOperands>
bool rows_are_aligned(
    const Rows<kOperands>& rows, int k, const void* data, Dtype dtype, int64_t lanes) {
  const int64_t bytes = std::min<int64_t>(lanes * size_of(dtype), kPackBytes);
  bool aligned = is_aligned(data, bytes);
  for (int d = 0; d < rows.rank; ++d) {
    aligned &= rows.dims[d].strides[k] * size_of(dtype) % bytes == 0;
  }
  return aligned;
}

// The lanes of the widest pack of `dtype` that `fits`, or 0. Half a pack is for heads such as 72,
// whose second half starts at an odd multiple of 8 bytes.
template <class Fits>
int widest_rotary_pack(Dtype dtype, const Fits& fits) {
  const int lanes = static_cast<int>(kPackBytes / size_of(dtype));
  return fits(lanes) ? lanes : lanes > 2 && fits(lanes / 2) ? lanes / 2 : 0;
}

// 0 unless x and out have one dtype, and every row can be moved in aligned packs.
inline int rotary_lanes(const RotaryArgs& args) {
  return widest_rotary_pack(args.x.dtype, [&](int lanes) {
    const auto aligned = [&](int k, const auto& array) {
      return rows_are_aligned(args.rows, k, array.data, array.dtype, lanes);
    };
    return args.x.dtype == args.out.dtype && args.pairs % lanes == 0 &&
           args.features % lanes == 0 && aligned(RotaryArgs::kX, args.x) &&
           aligned(RotaryArgs::kOut, args.out) && aligned(RotaryArgs::kCos, args.cos) &&
           aligned(RotaryArgs::kSin, args.sin);
  });
}

// The same for the gradient and x.
inline int rotary_lanes(const RotaryTableGradArgs& args) {
  return widest_rotary_pack(args.x.dtype, [&](int lanes) {
    const auto aligned = [&](int k, AnyInput array) {
      return rows_are_aligned(args.kept, k, array.data, array.dtype, lanes) &&
             rows_are_aligned(args.summed, k, array.data, array.dtype, lanes);
    };
    return args.x.dtype == args.grad.dtype && args.pairs % lanes == 0 &&
           aligned(RotaryTableGradArgs::kGrad, args.grad) &&
           aligned(RotaryTableGradArgs::kX, args.x);
  });
}

// Moves the longest dimension along which the tables repeat, if any, to the front of `args.rows`.
inline RotaryPackPlan plan_rotary_packs(RotaryArgs& args, int lanes) {
  const auto repeats = [](const auto& dim) {
    return dim.strides[RotaryArgs::kCos] == 0 && dim.strides[RotaryArgs::kSin] == 0 ? dim.size : 1;
  };
  const auto dims = args.rows.dims.begin();
  const auto longest = std::max_element(
      dims, dims + args.rows.rank,
      [&](const auto& a, const auto& b) { return repeats(a) < repeats(b); });
  std::rotate(dims, longest, longest + 1);

  RotaryPackPlan plan{};
  plan.turning_chunks = args.pairs / lanes;
  plan.chunks = (args.features - args.pairs) / lanes;
  plan.group_rows = repeats(*dims) > 1 ? kRotaryRowsPerThread : 1;
  plan.groups = ceil_div(dims->size, plan.group_rows);
  plan.threads = args.rows.count() / dims->size * plan.groups * plan.chunks;
  return plan;
}

}  // namespace precise::cuda
