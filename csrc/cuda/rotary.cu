// The rotary kernels. cuda/rotary_plan.h says which thread does what.
#include "cuda/rotary.h"

#include "cuda/kernel.cuh"
#include "cuda/rotary_plan.h"

namespace precise::cuda {
namespace {

// In either pairing, a chunk is the pack at `column` and the one `pairs` further on, which keeps a
// warp's accesses contiguous. Interleaved, each of the two holds N / 2 whole pairs.
template <class W, int N, bool kInterleaved>
__device__ __forceinline__ std::array<W, N> load_rotary_table(
    const W* row, int64_t column, int64_t pairs) {
  if constexpr (kInterleaved) {
    using HalfPack = Pack<W, N / 2>;
    const std::array<HalfPack, 2> halves{
        HalfPack::load(row + column / 2), HalfPack::load(row + (column + pairs) / 2)};
    return bits_as<std::array<W, N>>(halves);
  } else {
    return Pack<W, N>::load(row + column).lanes();
  }
}

template <class T, class W, bool kInterleaved>
__global__ void __launch_bounds__(kMaxThreads, /*minBlocksPerMultiprocessor=*/2)
    rotary_packs_kernel(const __grid_constant__ RotaryArgs args, const RotaryPackPlan plan) {
  constexpr int N = kPackLanes<T>;
  const int64_t thread = global_thread();
  if (thread >= plan.threads) {
    return;
  }
  const int64_t chunk = thread % plan.chunks;
  const int64_t group = thread / plan.chunks;
  const int64_t first_row = group % plan.groups * plan.group_rows;
  const auto& along = args.rows.dims[0];
  const int rows = clamp_count(along.size - first_row, plan.group_rows);
  auto at = args.rows.offsets(group / plan.groups, /*first=*/1);
#pragma unroll
  for (int k = 0; k < RotaryArgs::kOperands; ++k) {
    at[k] += first_row * along.strides[k];
  }

  const bool turns = chunk < plan.turning_chunks;
  const int64_t column = chunk * N + (turns ? 0 : args.pairs);
  const T* x = args.x.as<T>() + at[RotaryArgs::kX] + column;
  T* out = args.out.as<T>() + at[RotaryArgs::kOut] + column;
  const int64_t x_stride = along.strides[RotaryArgs::kX];
  const int64_t out_stride = along.strides[RotaryArgs::kOut];
  if (!turns) {
    for (int r = 0; r < rows; ++r) {
      Pack<T>::load(x + r * x_stride).store(out + r * out_stride);
    }
    return;
  }

  std::array<Pack<T>, 2> packs[kRotaryRowsPerThread];
#pragma unroll
  for (int r = 0; r < kRotaryRowsPerThread; ++r) {
    if (r < rows) {
      packs[r] = {Pack<T>::load(x + r * x_stride), Pack<T>::load(x + r * x_stride + args.pairs)};
    }
  }
  const auto cos = load_rotary_table<W, N, kInterleaved>(
      args.cos.as<W>() + at[RotaryArgs::kCos], column, args.pairs);
  auto sin = load_rotary_table<W, N, kInterleaved>(
      args.sin.as<W>() + at[RotaryArgs::kSin], column, args.pairs);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sin[i] = args.inverse ? -sin[i] : sin[i];
  }
#pragma unroll
  for (int r = 0; r < kRotaryRowsPerThread; ++r) {
    if (r < rows) {
      auto lanes = bits_as<std::array<T, 2 * N>>(packs[r]);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto [a, b] = rotary_features(i, N, kInterleaved);
        const auto y = rotate<W>({round_to<W>(lanes[a]), round_to<W>(lanes[b])}, cos[i], sin[i]);
        lanes[a] = round_to<T>(y.a);
        lanes[b] = round_to<T>(y.b);
      }
      const auto turned = bits_as<std::array<Pack<T>, 2>>(lanes);
      turned[0].store(out + r * out_stride);
      turned[1].store(out + r * out_stride + args.pairs);
    }
  }
}

// Any dtypes and alignment: a thread takes one pair, or one feature that passes through.
template <class W>
__global__ void __launch_bounds__(kMaxThreads)
    rotary_general_kernel(const __grid_constant__ RotaryArgs args, int64_t threads) {
  const int64_t thread = global_thread();
  if (thread >= threads) {
    return;
  }
  const int64_t per_row = args.features - args.pairs;
  const int64_t i = thread % per_row;
  const auto at = args.rows.offsets(thread / per_row);
  const AnyInput x = args.x + at[RotaryArgs::kX];
  const AnyOutput out = args.out + at[RotaryArgs::kOut];
  if (i >= args.pairs) {
    out.store(i + args.pairs, x.load<W>(i + args.pairs));
    return;
  }
  const auto [a, b] = rotary_features(i, args.pairs, args.interleaved);
  const W cos = args.cos.as<W>()[at[RotaryArgs::kCos] + i];
  const W sin = args.sin.as<W>()[at[RotaryArgs::kSin] + i];
  const auto y = rotate<W>({x.load<W>(a), x.load<W>(b)}, cos, args.inverse ? -sin : sin);
  out.store(a, y.a);
  out.store(b, y.b);
}

// A thread sums one element of each result.
__global__ void __launch_bounds__(kMaxThreads)
    rotary_table_grads_kernel(const __grid_constant__ RotaryTableGradArgs args, int64_t threads) {
  const int64_t thread = global_thread();
  if (thread >= threads) {
    return;
  }

  const Pair<int64_t> features = rotary_features(thread % args.pairs, args.pairs, args.interleaved);
  const auto load = [&](AnyInput row) {
    return Pair<double>{row.load<double>(features.a), row.load<double>(features.b)};
  };
  Pair<double> sums{};
  args.for_each_term(thread / args.pairs, [&](AnyInput grad, AnyInput x) {
    const auto terms = rotary_table_terms(load(grad), load(x));
    sums = {sums.a + terms.a, sums.b + terms.b};
  });
  args.grad_cos[thread] = sums.a;
  args.grad_sin[thread] = sums.b;
}

template <class W>
cudaError_t launch_rotary(RotaryArgs args, cudaStream_t stream) {
  if (!rotary_fits_packs(args)) {
    const int64_t threads = args.rows.count() * (args.features - args.pairs);
    return launch(rotary_general_kernel<W>, one_thread_each(threads), stream, args, threads);
  }
  const RotaryPackPlan plan = plan_rotary_packs(args);
  return visit(args.x.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) <= sizeof(W)) {
      return launch(
          args.interleaved ? rotary_packs_kernel<T, W, true> : rotary_packs_kernel<T, W, false>,
          one_thread_each(plan.threads), stream, args, plan);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace

cudaError_t rotary(const RotaryArgs& args, cudaStream_t stream) {
  return args.cos.dtype == Dtype::kDouble ? launch_rotary<double>(args, stream)
                                          : launch_rotary<float>(args, stream);
}

cudaError_t rotary_table_grads(const RotaryTableGradArgs& args, cudaStream_t stream) {
  const int64_t threads = args.result_rows() * args.pairs;
  return launch(rotary_table_grads_kernel, one_thread_each(threads), stream, args, threads);
}

}  // namespace precise::cuda
