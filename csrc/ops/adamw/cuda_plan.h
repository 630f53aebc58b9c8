// How adamw_ is spread over launches and blocks.
#pragma once

#include <algorithm>
#include <array>

#include "kernel/cuda/plan.h"
#include "ops/adamw/args.h"

namespace precise::cuda {

// Elements that a thread moves at a time: 16 bytes of a 16-bit array.
inline constexpr int kAdamwLanes = 8;
// Enough to pay for working out a step's scalars in float64, which each block does anew.
inline constexpr int kAdamwPacksPerThread = 4;
inline constexpr int kAdamwBlockSize = kMaxThreads * kAdamwPacksPerThread * kAdamwLanes;
// As many as fit in a kernel's 4 KB of arguments. Nothing is copied to the device beforehand.
inline constexpr int kAdamwTensorsPerLaunch = 44;

struct AdamwBatch {
  AdamwScalars scalars;
  int count;
  std::array<int64_t, kAdamwTensorsPerLaunch> first_blocks;
  std::array<AdamwTensor, kAdamwTensorsPerLaunch> tensors;
};

// Fills `batch` with the tensors from `first` on, and returns its launch.
inline Launch plan_adamw(const AdamwArgs& args, int64_t first, AdamwBatch& batch) {
  batch.scalars = args.scalars;
  batch.count = static_cast<int>(std::min<int64_t>(args.count - first, kAdamwTensorsPerLaunch));
  int64_t blocks = 0;
  for (int i = 0; i < batch.count; ++i) {
    batch.tensors[i] = args.tensors[first + i];
    batch.first_blocks[i] = blocks;
    blocks += ceil_div(batch.tensors[i].size, kAdamwBlockSize);
  }
  return {blocks, kMaxThreads, sizeof(AdamwStep)};
}

}  // namespace precise::cuda
