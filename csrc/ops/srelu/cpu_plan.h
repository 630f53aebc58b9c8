// How the CPU kernels cut an SReLU call into tasks. See Note [Outer, channels, inner].
#pragma once

#include "kernel/cpu/block.h"
#include "ops/srelu/args.h"

namespace precise::cpu::PRECISE_ISA {

// A tile of columns this wide has its tables in L1. With many rows, a wider one is faster all the
// same, because memory is read in longer runs.
inline constexpr int64_t kTileWidth = 1024;
inline constexpr int64_t kMaxTileWidth = 4 * kTileWidth;

// By planes, the most channels whose parameters a task holds.
inline constexpr int64_t kMaxTileChannels = 512;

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
// their sums to different *slots*, which are added up in order afterwards. The slots depend on the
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

  // Whether every run of elements starts a whole number of blocks into the array.
  bool keeps_blocks_aligned() const {
    const int64_t channels_apart = by_columns ? std::gcd(channels.size, channels.step) : 1;
    return channels_apart * inner.size % kBlockSize == 0;
  }

  Task operator[](int64_t task) const {
    // Planes go in memory order. Columns go down one tile after another, to share its set-up.
    const int64_t slot = by_columns ? task % slots() : task / channels.count;
    const int64_t tile = by_columns ? task / slots() : task % channels.count;
    return {rows[slot / inner.count], channels[tile], inner[slot % inner.count], slot};
  }
};

inline SreluPlan plan_srelu(const SreluArgs& args, bool with_sums) {
  const SreluShape& shape = args.shape;
  // Enough tasks to balance many threads; more would only add slots.
  constexpr int64_t kMaxTasks = 256;
  // A slot takes 32 bytes per channel: at most 3% of the 16-bit elements that it sums up.
  constexpr int64_t kMinSlotElements = 512;
  // Setting up a tile of columns costs about as much as a few rows of it.
  constexpr int64_t kMinTileRows = 64;
  constexpr int64_t kMinTileWidth = 128;

  const int64_t task_size = std::max(kGrainSize, shape.size() / kMaxTasks);
  const int64_t period = shape.channels * shape.inner;
  // Measured: 7 x 7 planes are faster by columns in 16 bits, and by planes in 32.
  const int64_t min_plane = shape.outer < 8 ? kBlockSize : size_of(args.x.dtype) == 2 ? 96 : 32;

  if (shape.channels == 1 || shape.inner >= min_plane) {
    const Split inner = Split::at_least(shape.inner, task_size, kBlockSize);
    const int64_t min_rows = ceil_div(kMinSlotElements, inner.step);
    const Split rows = Split::at_least(shape.outer, std::max(min_rows, task_size / period));
    // Small planes stay together, so that memory is read in long runs.
    const int64_t min_channels = std::min(
        std::max(ceil_div(task_size, rows.step * inner.step), 4 * kMaxTileWidth / inner.step),
        kMaxTileChannels / 2);
    return {false, rows, Split::at_least(shape.channels, min_channels), inner};
  }

  // Tiles are whole channels wide and, where that fits, whole blocks too.
  int64_t repeats = 1;
  int64_t tile_channels = kTileWidth / shape.inner;
  if (period <= kTileWidth) {
    const int64_t aligned = kBlockSize / std::gcd<int64_t>(period, kBlockSize);
    repeats = round_up(ceil_div(kMinTileWidth, period), aligned);
    repeats = std::min({repeats, kTileWidth / period, shape.outer});
    tile_channels = shape.channels * repeats;
  } else {
    const int64_t aligned = kBlockSize / std::gcd<int64_t>(shape.inner, kBlockSize);
    if (aligned * shape.inner <= 2 * kTileWidth) {
      tile_channels = std::max(tile_channels / aligned * aligned, aligned);
    }
  }
  const int64_t min_rows = std::max(
      {kMinTileRows, task_size / (tile_channels * shape.inner),
       with_sums ? ceil_div(kMinSlotElements, repeats * shape.inner) : 1});
  const Split rows = Split::at_least(ceil_div(shape.outer, repeats), min_rows);
  const int64_t row_channels = shape.channels * repeats;
  if (rows.size >= 4 * kMinTileRows) {
    // Channels are summed apart, so this use of the number of threads changes no bit.
    const int64_t tasks = rows.count * ceil_div(row_channels, tile_channels);
    const int64_t most = kMaxTileWidth / std::max(kTileWidth, tile_channels * shape.inner);
    tile_channels *= std::clamp<int64_t>(tasks / (2 * thread_count()), 1, most);
  }
  return {true, rows, Split(row_channels, tile_channels), Split(shape.inner, shape.inner)};
}

}  // namespace precise::cpu::PRECISE_ISA
