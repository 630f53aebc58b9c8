// How an SReLU call is spread over blocks. See Note [Outer, channels, inner].
//
// A block writes its sums for each of its channels to one *slot* of the scratch array, which is
// [samples, kSreluParameters, slots, channels]. A second kernel adds the slots up. The plan depends
// on alignment only for the width of accesses, so alignment does not change any bit.
#pragma once

#include <algorithm>
#include <numeric>

#include "kernel/cuda/plan.h"
#include "ops/srelu/args.h"

namespace precise::cuda {

// Packs that a thread loads before it uses the first.
inline constexpr int kSreluPacksInFlight = 4;

// A block works on one channel. It numbers the aligned packs that touch that channel's planes, and
// takes a range of them. Only the packs at a plane's two ends can be partial.
struct SreluPlanes {
  int64_t packs_per_plane;
  // A step of one pack per thread, as whole planes and the remaining packs.
  int64_t step_planes;
  int64_t step_packs;
};

// A block works on a tile: some whole channels, over a range of rows. Each thread keeps to one pack
// of columns. A row holds all channels, or several repeats of them if that aligns it.
struct SreluColumns {
  int64_t row_channels;
  int64_t tiles;  // per row
  int tile_channels;
  int tile_packs;   // threads across
  int thread_rows;  // threads down
  // The threads that share one of the tile's sums, and how many of them split its columns.
  int group;
  int group_columns;
};

struct SreluPlan {
  bool by_columns;
  bool aligned;
  int packs_per_thread;  // a multiple of kSreluPacksInFlight
  int64_t slots;         // these two are those of one sample
  unsigned sample_blocks;
  Launch launch;
  SreluPlanes planes;
  SreluColumns columns;
};

// Added to the block size, this stride spreads one thread's lanes over the banks of shared memory.
inline constexpr int kSreluBankPadding = 4;

// `steps` is how many blocks there would be with one pack per thread, and `step_bytes` how much of
// one channel such a block would cover.
inline int srelu_packs_per_thread(int64_t steps, int64_t step_bytes, bool with_sums) {
  // A slot takes 32 bytes per channel, which this keeps to about 4% of what it sums up.
  constexpr int64_t kMinSlotBytes = 768;
  const int64_t wanted =
      std::max(steps / tuning.target_blocks, with_sums ? ceil_div(kMinSlotBytes, step_bytes) : 1);
  // See Note [Accuracy of the parameter gradients]: each lane's sum gets one term per pack.
  static_assert(kMaxNarrowTerms % kSreluPacksInFlight == 0);
  const int most = std::min(tuning.max_packs_per_thread, kMaxNarrowTerms);
  return static_cast<int>(round_up(std::clamp<int64_t>(wanted, 1, most), kSreluPacksInFlight));
}

inline void plan_srelu_planes(const SreluArgs& args, int lanes, bool with_sums, SreluPlan& plan) {
  const SreluShape& shape = args.shape;
  const int64_t per_plane = shape.inner / lanes + (shape.inner % lanes ? 2 : 0);
  const int64_t packs = shape.outer * per_plane;
  const int64_t threads =
      std::min<int64_t>(kMaxThreads, round_up(ceil_div(packs, kSreluPacksInFlight), kWarpSize));
  const int64_t steps = ceil_div(packs, threads);
  const int most = srelu_packs_per_thread(
      steps * shape.channels * args.samples, threads * kPackBytes, with_sums);
  plan.slots = ceil_div(steps, most);
  plan.packs_per_thread =
      static_cast<int>(round_up(ceil_div(steps, plan.slots), kSreluPacksInFlight));
  plan.planes = {per_plane, threads / per_plane, threads % per_plane};
  const int64_t shared = with_sums ? threads / kWarpSize * sizeof(PerParameter<double>) : 0;
  plan.launch = {plan.slots * shape.channels, static_cast<int>(threads), static_cast<int>(shared)};
}

inline void plan_srelu_columns(const SreluArgs& args, int lanes, bool with_sums, SreluPlan& plan) {
  const SreluShape& shape = args.shape;
  // Repeats multiply the scratch, which pays off only if there are enough rows.
  int64_t repeats = lanes / std::gcd<int64_t>(shape.channels * shape.inner, lanes);
  if (repeats > 1 && shape.outer < 8 * repeats) {
    repeats = 1;
    plan.aligned &= shape.outer == 1;
  }
  const int64_t rows = ceil_div(shape.outer, repeats);

  // A tile is made of units: the fewest channels that fill whole packs. It is narrow and tall, so
  // that its sums cover many rows, unless there are too few rows to occupy its threads.
  SreluColumns& c = plan.columns;
  c.row_channels = shape.channels * repeats;
  const int64_t unit_channels = lanes / std::gcd<int64_t>(shape.inner, lanes);
  const int64_t unit_packs = unit_channels * shape.inner / lanes;
  const int64_t useful_thread_rows = ceil_div(rows, kSreluPacksInFlight);
  const int64_t wanted_packs =
      std::max<int64_t>(tuning.min_tile_packs, kMaxThreads / useful_thread_rows);
  const int64_t units = std::min(
      {ceil_div(wanted_packs, unit_packs), kMaxThreads / unit_packs,
       ceil_div(c.row_channels, unit_channels)});
  c.tile_channels = static_cast<int>(units * unit_channels);
  c.tile_packs = static_cast<int>(units * unit_packs);
  c.thread_rows =
      static_cast<int>(std::min<int64_t>(kMaxThreads / c.tile_packs, useful_thread_rows));
  c.tiles = ceil_div(c.row_channels, c.tile_channels);

  const int64_t steps = ceil_div(rows, c.thread_rows);
  const int64_t step_bytes = c.thread_rows * shape.inner * (kPackBytes / lanes);
  const int most = srelu_packs_per_thread(steps * c.tiles * args.samples, step_bytes, with_sums);
  const int64_t row_blocks = ceil_div(steps, most);
  plan.packs_per_thread =
      static_cast<int>(round_up(ceil_div(steps, row_blocks), kSreluPacksInFlight));
  plan.slots = row_blocks * repeats;

  const int threads = static_cast<int>(round_up(c.tile_packs * c.thread_rows, kWarpSize));
  c.group = floor_power_of_two(std::min(kWarpSize, threads / (kSreluParameters * c.tile_channels)));
  c.group_columns = floor_power_of_two(std::min<int64_t>(c.group, shape.inner));
  // Shared memory holds the tile's parameters first, and later every lane's sums.
  const int values = with_sums ? lanes * (threads + kSreluBankPadding) : c.tile_channels;
  const int value_bytes = std::max(kPackBytes / lanes, 4);
  plan.launch = {row_blocks * c.tiles, threads, kSreluParameters * values * value_bytes};
}

inline SreluPlan plan_srelu(const SreluArgs& args, bool with_sums) {
  const int lanes = static_cast<int>(kPackBytes / size_of(args.x.dtype));
  SreluPlan plan{};
  plan.aligned = is_aligned(args.x.data) && is_aligned(args.out) &&
                 (args.uniform_grad || is_aligned(args.grad)) &&
                 (args.samples == 1 || args.shape.size() % lanes == 0);
  // A unit of columns is at most `inner` packs wide, and has to fit in a block.
  plan.by_columns = args.shape.channels > 1 && args.shape.inner <= kMaxThreads;
  (plan.by_columns ? plan_srelu_columns : plan_srelu_planes)(args, lanes, with_sums, plan);
  plan.sample_blocks = static_cast<unsigned>(plan.launch.blocks);
  plan.launch.blocks *= args.samples;
  return plan;
}

}  // namespace precise::cuda
