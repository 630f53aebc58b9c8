// How the CPU kernels cut an SReLU call into tasks. See Note [Outer, channels, inner].
#pragma once

#include "args/srelu.h"
#include "cpu/block.h"

namespace precise::cpu::PRECISE_ISA {

// The widest tile of columns. Its parameters and running sums have to stay in cache.
inline constexpr int64_t kMaxTileWidth = 1024;

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const {
    return end - begin;
  }
};

// [0, size) in `count` ranges of `step`, the last one perhaps shorter.
struct Split {
  int64_t size;
  int64_t step;
  int64_t count;

  Split(int64_t size, int64_t step) : size(size), step(step), count(ceil_div(size, step)) {}

  // About equal ranges, none much shorter than `least`, starting on multiples of `multiple`.
  static Split at_least(int64_t size, int64_t least, int64_t multiple = 1) {
    return {size, round_up(ceil_div(size, std::max<int64_t>(size / least, 1)), multiple)};
  }

  Range operator[](int64_t i) const {
    return {i * step, std::min(size, (i + 1) * step)};
  }
};

// A task is a box of rows, channels and inner elements. Tasks that share their channels write
// their sums to different *slots*, which are added up in order afterwards. The plan depends on the
// shape alone, so the bits do not depend on the number of threads.
struct SreluPlan {
  struct Task {
    Range rows;
    Range channels;
    Range inner;
    int64_t slot;
  };

  bool by_columns;
  // By columns, short rows are joined end to end. `channels` then counts each repeat anew, and the
  // last row may be incomplete.
  Split rows;
  Split channels;
  Split inner;

  int64_t slots() const {
    return rows.count * inner.count;
  }

  int64_t tasks() const {
    return slots() * channels.count;
  }

  Task operator[](int64_t task) const {
    const int64_t slot = task / channels.count;
    return {
        rows[slot / inner.count], channels[task % channels.count], inner[slot % inner.count], slot};
  }
};

inline SreluPlan plan_srelu(const SreluShape& shape, bool with_sums) {
  // Enough tasks to balance many threads; more would only add slots.
  constexpr int64_t kMaxTasks = 256;
  // A slot takes 32 bytes per channel: at most 3% of the 16-bit elements that it sums up.
  constexpr int64_t kMinSlotElements = 512;
  // Setting up a tile of columns costs about as much as a few rows of it.
  constexpr int64_t kMinTileRows = 64;
  constexpr int64_t kMinTileWidth = 128;

  const int64_t task_size = std::max(kGrainSize, shape.size() / kMaxTasks);
  const int64_t period = shape.channels * shape.inner;
  const int64_t min_plane = shape.outer < 8 ? kBlockSize : 256;

  if (shape.channels == 1 || shape.inner >= min_plane) {
    const Split inner = Split::at_least(shape.inner, task_size, kBlockSize);
    const int64_t min_rows = with_sums ? ceil_div(kMinSlotElements, inner.step) : 1;
    const Split rows = Split::at_least(shape.outer, std::max(min_rows, task_size / period));
    const int64_t min_channels = ceil_div(task_size, rows.step * inner.step);
    return {false, rows, Split::at_least(shape.channels, min_channels), inner};
  }

  // Tiles are whole channels wide and, where that fits, whole blocks too.
  int64_t repeats = 1;
  int64_t tile_channels = kMaxTileWidth / shape.inner;
  if (period <= kMaxTileWidth) {
    const int64_t aligned = kBlockSize / std::gcd<int64_t>(period, kBlockSize);
    repeats = round_up(ceil_div(kMinTileWidth, period), aligned);
    repeats = std::min({repeats, kMaxTileWidth / period, shape.outer});
    tile_channels = shape.channels * repeats;
  } else {
    const int64_t aligned = kBlockSize / std::gcd<int64_t>(shape.inner, kBlockSize);
    tile_channels -= tile_channels >= aligned ? tile_channels % aligned : 0;
  }
  const int64_t min_rows = std::max(
      {kMinTileRows, task_size / (tile_channels * shape.inner),
       with_sums ? ceil_div(kMinSlotElements, repeats * shape.inner) : 1});
  return {
      true, Split::at_least(ceil_div(shape.outer, repeats), min_rows),
      Split(shape.channels * repeats, tile_channels), Split(shape.inner, shape.inner)};
}

}  // namespace precise::cpu::PRECISE_ISA
