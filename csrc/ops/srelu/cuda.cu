// The SReLU kernels. cuda_plan.h says which block does what.
#include "kernel/cuda/sums.cuh"
#include "ops/srelu/cuda_plan.h"

namespace precise::cuda {
namespace {

// Limits the registers, so that one block can compute while another waits for memory.
constexpr int kSreluMinBlocks = 2;

template <class T>
using PerLane = std::array<PerParameter<opmath_t<T>>, kPackLanes<T>>;

// Which sample a block works on, and which of that sample's blocks it is.
struct SreluBlock {
  int64_t sample;
  int64_t index;

  __device__ __forceinline__ explicit SreluBlock(unsigned sample_blocks)
      : sample(blockIdx.x / sample_blocks), index(blockIdx.x % sample_blocks) {}

  __device__ __forceinline__ double* scratch(const SreluArgs& args, int64_t slots) const {
    return args.scratch + sample * kSreluParameters * slots * args.shape.channels;
  }
};

// The pass itself, over the packs that `next_span` yields. Returns each lane's sums.
template <class T, SreluPass kPass, class NextSpan>
__device__ __forceinline__ PerLane<T> run_srelu_packs(
    const SreluArgs& args,
    const SreluPlan& plan,
    const PerLane<T>& parameters,
    NextSpan next_span) {
  using W = opmath_t<T>;
  constexpr int N = kPackLanes<T>;
  // The sums leave registers for only half as many packs, each of which is two loads here.
  constexpr int kInFlight = kSreluPacksInFlight / (kPass == SreluPass::kAllGrads ? 2 : 1);
  // Lanes outside a span hold NaN, which falls in the middle piece and so adds to no sum.
  const T padding = std::numeric_limits<T>::quiet_NaN();
  const T* grad = static_cast<const T*>(args.grad);
  const bool uniform = kPass != SreluPass::kValue && args.uniform_grad;

  Pack<T> grads[kInFlight];
  if constexpr (kPass != SreluPass::kValue) {
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      grads[u] = Pack<T>::filled(uniform ? *grad : padding);
    }
  }
  PerLane<T> sums{};
#pragma unroll 1
  for (int done = 0; done < plan.packs_per_thread; done += kInFlight) {
    Span<N> spans[kInFlight];
    Pack<T> xs[kInFlight];
    bool all_wide = true;
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      spans[u] = next_span();
      all_wide &= spans[u].is_wide(plan.aligned);
    }
    const auto load_all = [&](const auto& load) {
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        xs[u] = load(args.x.as<T>(), spans[u]);
        if (kPass != SreluPass::kValue && !uniform) {
          grads[u] = load(grad, spans[u]);
        }
      }
    };
    // The usual case has a branch of its own, so that nothing between its loads waits for one.
    if (all_wide) {
      load_all(
          [](const T* array, const Span<N>& span) { return Pack<T>::load(array + span.offset); });
    } else {
      load_all([&](const T* array, const Span<N>& span) {
        return span.load(array, plan.aligned, padding);
      });
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const auto x = xs[u].lanes();
      std::array<T, N> result;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if constexpr (kPass == SreluPass::kValue) {
          result[i] = T(srelu_value<W>(x[i], parameters[i]));
        } else {
          const W g = grads[u].lanes()[i];
          result[i] = T(g * srelu_slope<W>(x[i], parameters[i]));
          if constexpr (kPass == SreluPass::kAllGrads) {
            srelu_accumulate<W>(g, x[i], parameters[i], sums[i]);
          }
        }
      }
      if (kPass != SreluPass::kAllGrads || args.out) {
        spans[u].store(static_cast<T*>(args.out), plan.aligned, result);
      }
    }
  }
  return sums;
}

template <class T, SreluPass kPass>
__global__ void __launch_bounds__(kMaxThreads, kSreluMinBlocks)
    srelu_planes_kernel(const PRECISE_GRID_CONSTANT SreluArgs args, const SreluPlan plan) {
  constexpr int N = kPackLanes<T>;
  const SreluShape& shape = args.shape;
  const SreluPlanes& planes = plan.planes;
  const SreluBlock block(plan.sample_blocks);
  const int64_t channel = block.index % shape.channels;
  const int64_t slot = block.index / shape.channels;

  PerLane<T> parameters;
#pragma unroll
  for (int k = 0; k < kSreluParameters; ++k) {
    const auto value = args.parameter<opmath_t<T>>(k, block.sample * shape.channels + channel);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      parameters[i][k] = value;
    }
  }

  const int64_t period = shape.channels * shape.inner;
  const int64_t size = shape.size();
  const int64_t first_pack = slot * plan.packs_per_thread * blockDim.x + threadIdx.x;
  int64_t plane = first_pack / planes.packs_per_plane * period + channel * shape.inner;
  int64_t pack = first_pack % planes.packs_per_plane;
  const PerLane<T> sums = run_srelu_packs<T, kPass>(args, plan, parameters, [&] {
    const int64_t offset = (plane & -int64_t{N}) + pack * N;
    const Span<N> span{
        block.sample * size + offset, clamp_count(plane - offset, N),
        plane < size ? clamp_count(plane + shape.inner - offset, N) : 0};
    plane += planes.step_planes * period;
    pack += planes.step_packs;
    if (pack >= planes.packs_per_plane) {
      pack -= planes.packs_per_plane;
      plane += period;
    }
    return span;
  });

  if constexpr (kPass == SreluPass::kAllGrads) {
    auto* warp_sums = shared_memory<PerParameter<double>>();
#pragma unroll
    for (int k = 0; k < kSreluParameters; ++k) {
      double sum = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sum += sums[i][k];
      }
      sum = group_sum(sum, kWarpSize);
      if (threadIdx.x % kWarpSize == 0) {
        warp_sums[threadIdx.x / kWarpSize][k] = sum;
      }
    }
    __syncthreads();
    if (const int k = threadIdx.x; k < kSreluParameters) {
      double sum = 0;
      for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
        sum += warp_sums[warp][k];
      }
      block.scratch(args, plan.slots)[(k * plan.slots + slot) * shape.channels + channel] = sum;
    }
  }
}

// Adds up a tile's per-lane sums by channel, and writes them to `slot`, which starts at the tile's
// first channel.
template <class T>
__device__ __forceinline__ void reduce_srelu_tile(
    const SreluShape& shape,
    const SreluPlan& plan,
    const PerLane<T>& sums,
    int channels,
    double* slot) {
  constexpr int N = kPackLanes<T>;
  const SreluColumns& c = plan.columns;
  const int inner = static_cast<int>(shape.inner);
  const int threads = blockDim.x;
  const int stride = threads + kSreluBankPadding;
  auto* shared = shared_memory<opmath_t<T>>();  // [kSreluParameters, N, stride]

  __syncthreads();  // every thread has taken its parameters from there
#pragma unroll
  for (int k = 0; k < kSreluParameters; ++k) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      shared[(k * N + i) * stride + threadIdx.x] = sums[i][k];
    }
  }
  __syncthreads();

  const int member = threadIdx.x % c.group;
  const int outputs = kSreluParameters * channels;
  for (int first = 0; first < outputs; first += threads / c.group) {
    const int output = first + threadIdx.x / c.group;
    const int k = output / channels;
    const int channel = output % channels;
    double sum = 0;
    for (int j = member % c.group_columns; output < outputs && j < inner; j += c.group_columns) {
      const int column = channel * inner + j;
      const auto* values = shared + (k * N + column % N) * stride + column / N;
      for (int row = member / c.group_columns; row < c.thread_rows;
           row += c.group / c.group_columns) {
        sum += values[row * c.tile_packs];
      }
    }
    sum = group_sum(sum, c.group);
    if (output < outputs && member == 0) {
      slot[k * plan.slots * shape.channels + channel] = sum;
    }
  }
}

template <class T, SreluPass kPass>
__global__ void __launch_bounds__(kMaxThreads, kSreluMinBlocks)
    srelu_columns_kernel(const PRECISE_GRID_CONSTANT SreluArgs args, const SreluPlan plan) {
  using W = opmath_t<T>;
  constexpr int N = kPackLanes<T>;
  const SreluShape& shape = args.shape;
  const SreluColumns& c = plan.columns;
  const int inner = static_cast<int>(shape.inner);
  const SreluBlock block(plan.sample_blocks);
  const int64_t row_block = block.index / c.tiles;
  const int64_t first_channel = block.index % c.tiles * c.tile_channels;
  const int channels = clamp_count(c.row_channels - first_channel, c.tile_channels);

  // Parameters go through shared memory, so that a thread waits for about one load, not 4 N.
  W* shared = shared_memory<W>();  // [kSreluParameters, channels]
#pragma unroll 1
  for (int i = threadIdx.x; i < kSreluParameters * channels; i += blockDim.x) {
    const int64_t channel = (first_channel + i % channels) % shape.channels;
    shared[i] = args.parameter<W>(i / channels, block.sample * shape.channels + channel);
  }
  __syncthreads();

  const int thread_row = threadIdx.x / c.tile_packs;
  const int column = threadIdx.x % c.tile_packs * N;
  const int lanes = thread_row < c.thread_rows ? clamp_count(channels * inner - column, N) : 0;
  PerLane<T> parameters;
  int channel = column / inner;
  int within = column % inner;
#pragma unroll
  for (int i = 0; i < N; ++i) {
#pragma unroll
    for (int k = 0; k < kSreluParameters; ++k) {
      parameters[i][k] = i < lanes ? shared[k * channels + channel] : W{0};
    }
    if (++within == inner) {
      within = 0;
      ++channel;
    }
  }

  const int64_t begin = block.sample * shape.size();
  const int64_t end = begin + shape.size();
  const int64_t row_size = c.row_channels * inner;
  const int64_t row = row_block * plan.packs_per_thread * c.thread_rows + thread_row;
  int64_t offset = begin + row * row_size + first_channel * inner + column;
  const PerLane<T> sums = run_srelu_packs<T, kPass>(args, plan, parameters, [&] {
    const Span<N> span{offset, 0, clamp_count(end - offset, lanes)};
    offset += c.thread_rows * row_size;
    return span;
  });

  if constexpr (kPass == SreluPass::kAllGrads) {
    // Each repeat of the channels within a row has the next slot.
    double* slot = block.scratch(args, plan.slots) + row_block * c.row_channels + first_channel;
    reduce_srelu_tile<T>(shape, plan, sums, channels, slot);
  }
}

// Each parameter has the blocks of `plan`, whose columns are the channels of all samples.
__global__ void __launch_bounds__(kMaxThreads)
    srelu_finish_kernel(const PRECISE_GRID_CONSTANT SreluArgs args, const SlotSumPlan plan) {
  const int k = static_cast<int>(blockIdx.x / plan.launch.blocks);
  if (!args.parameter_grads[k].data) {
    return;
  }
  const int64_t channels = args.shape.channels;
  sum_slots(
      plan, blockIdx.x % plan.launch.blocks, args.samples * channels, channels,
      [&](int64_t column) {
        return args.scratch + (column / channels * kSreluParameters + k) * plan.slots * channels +
               column % channels;
      },
      [&](int64_t column, double sum) { args.store_parameter_grad(k, column, sum); });
}

template <SreluPass kPass>
void launch_srelu(const SreluArgs& args, const SreluPlan& plan) {
  visit(args.x.dtype, [&](auto type) {
    using T = decltype(type);
    launch(
        plan.by_columns ? srelu_columns_kernel<T, kPass> : srelu_planes_kernel<T, kPass>,
        plan.launch, args, plan);
  });
}

void srelu_forward(const SreluArgs& args) {
  launch_srelu<SreluPass::kValue>(args, plan_srelu(args, /*with_sums=*/false));
}

int64_t srelu_scratch_size(const SreluArgs& args) {
  return args.samples * kSreluParameters * plan_srelu(args, /*with_sums=*/true).slots *
         args.shape.channels;
}

void srelu_backward(const SreluArgs& args) {
  const SreluPlan plan = plan_srelu(args, /*with_sums=*/args.scratch != nullptr);
  if (!args.scratch) {
    launch_srelu<SreluPass::kInputGrad>(args, plan);
    return;
  }
  launch_srelu<SreluPass::kAllGrads>(args, plan);
  const SlotSumPlan finish = plan_slot_sums(plan.slots, args.samples * args.shape.channels);
  Launch shape = finish.launch;
  shape.blocks *= kSreluParameters;
  launch(srelu_finish_kernel, shape, args, finish);
}

}  // namespace

const SreluKernels srelu_kernels{srelu_forward, srelu_backward, srelu_scratch_size};

}  // namespace precise::cuda
