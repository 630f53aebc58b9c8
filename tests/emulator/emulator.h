// Runs CUDA kernels on the host, one block at a time, with a fiber for each thread.
//
// A thread runs until it reaches a barrier, a shuffle or its end, and a warp runs as far as it can
// before the next one starts. So a missing barrier lets one thread get as far ahead of another as
// it ever could. A launch fails on:
//   - an empty or oversized grid or block, or too much shared memory
//   - a wide access that is misaligned
//   - a store to memory that it has loaded through the read-only cache
//   - a write just past the shared memory asked for, all of which starts as NaNs
//   - a barrier or shuffle that not all of its threads reach
#pragma once

#include <cuda_runtime.h>

#include <utility>
#include <vector>

namespace emulator {

// Of blocks in a grid, warps in a block and lanes in a warp.
enum class Order { kForward, kReverse, kShuffled };

struct Settings {
  Order order = Order::kForward;
  // Of a grid of more than 1024 blocks, run only the last 8. This reaches large offsets quickly.
  bool abridged = false;
  // Run nothing of the other grids, whose blocks may have long loops.
  bool skips_small_grids = false;
};

extern Settings settings;

// Each launch's kernel, and whether it made any wide access.
extern std::vector<std::pair<void*, bool>> launches;

}  // namespace emulator
