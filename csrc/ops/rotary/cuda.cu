// The rotary kernels. cuda_plan.h says which thread does what.
#include "kernel/cuda/kernel.cuh"
#include "ops/rotary/cuda_plan.h"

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

template <class T, class W, int N, bool kInterleaved>
__global__ void __launch_bounds__(kMaxThreads, /*minBlocksPerMultiprocessor=*/2)
    rotary_packs_kernel(const PRECISE_GRID_CONSTANT RotaryArgs args, const RotaryPackPlan plan) {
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
      Pack<T, N>::load(x + r * x_stride).store(out + r * out_stride);
    }
    return;
  }

  std::array<Pack<T, N>, 2> packs[kRotaryRowsPerThread];
#pragma unroll
  for (int r = 0; r < kRotaryRowsPerThread; ++r) {
    if (r < rows) {
      packs[r] = {
          Pack<T, N>::load(x + r * x_stride), Pack<T, N>::load(x + r * x_stride + args.pairs)};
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
      const auto turned = bits_as<std::array<Pack<T, N>, 2>>(lanes);
      turned[0].store(out + r * out_stride);
      turned[1].store(out + r * out_stride + args.pairs);
    }
  }
}

// Any dtypes and alignment: a thread takes one pair, or one feature that passes through.
template <class W>
__global__ void __launch_bounds__(kMaxThreads)
    rotary_general_kernel(const PRECISE_GRID_CONSTANT RotaryArgs args, int64_t threads) {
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

// A thread sums the N elements of each result that belong to one chunk.
template <class T, int N, bool kInterleaved>
__global__ void __launch_bounds__(kMaxThreads, /*minBlocksPerMultiprocessor=*/2)
    rotary_table_packs_kernel(
        const PRECISE_GRID_CONSTANT RotaryTableGradArgs args, int64_t threads) {
  using Chunk = std::array<Pack<T, N>, 2>;
  using Args = RotaryTableGradArgs;
  const int64_t thread = global_thread();
  if (thread >= threads) {
    return;
  }
  const int64_t row = thread / (args.pairs / N);
  const int64_t column = thread % (args.pairs / N) * N;
  const auto load = [&](const T* from) {
    return Chunk{Pack<T, N>::load(from + column), Pack<T, N>::load(from + column + args.pairs)};
  };
  const auto& strides = args.summed.dims[0].strides;

  Pair<double> sums[N] = {};
  args.for_each_run(row, [&](const auto& at, int64_t count) {
    const T* grad = args.grad.as<T>() + at[Args::kGrad];
    const T* x = args.x.as<T>() + at[Args::kX];
#pragma unroll 1
    for (int64_t done = 0; done < count; done += kRotaryTermsInFlight) {
      Chunk grads[kRotaryTermsInFlight];
      Chunk xs[kRotaryTermsInFlight];
#pragma unroll
      for (int u = 0; u < kRotaryTermsInFlight; ++u) {
        const int64_t term = done + u < count ? done + u : done;  // no branch between the loads
        grads[u] = load(grad + term * strides[Args::kGrad]);
        xs[u] = load(x + term * strides[Args::kX]);
      }
#pragma unroll
      for (int u = 0; u < kRotaryTermsInFlight; ++u) {
        const auto g = bits_as<std::array<T, 2 * N>>(grads[u]);
        const auto in = bits_as<std::array<T, 2 * N>>(xs[u]);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const auto [a, b] = rotary_features(i, N, kInterleaved);
          const auto terms = rotary_table_terms<double>(
              {round_to<double>(g[a]), round_to<double>(g[b])},
              {round_to<double>(in[a]), round_to<double>(in[b])});
          sums[i].a += done + u < count ? terms.a : 0;
          sums[i].b += done + u < count ? terms.b : 0;
        }
      }
    }
  });
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int64_t pair = !kInterleaved ? column + i
                         : i < N / 2   ? column / 2 + i
                                       : (column + args.pairs - N) / 2 + i;
    args.grad_cos[row * args.pairs + pair] = sums[i].a;
    args.grad_sin[row * args.pairs + pair] = sums[i].b;
  }
}

// Any dtypes and alignment: a thread sums one element of each result.
__global__ void __launch_bounds__(kMaxThreads) rotary_table_general_kernel(
    const PRECISE_GRID_CONSTANT RotaryTableGradArgs args, int64_t threads) {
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

// Calls `f` with a value of the type, and with the lanes and the pairing as constants.
template <class F>
void visit_rotary_pack(Dtype dtype, int lanes, bool interleaved, const F& f) {
  visit(dtype, [&](auto type) {
    constexpr int kWhole = kPackLanes<decltype(type)>;
    const auto with_lanes = [&](auto n) {
      interleaved ? f(type, n, std::true_type{}) : f(type, n, std::false_type{});
    };
    lanes == kWhole ? with_lanes(std::integral_constant<int, kWhole>{})
                    : with_lanes(std::integral_constant<int, std::max(kWhole / 2, 2)>{});
  });
}

template <class W>
void launch_rotary(RotaryArgs args) {
  const int lanes = rotary_lanes(args);
  if (lanes == 0) {
    const int64_t threads = args.rows.count() * (args.features - args.pairs);
    launch(rotary_general_kernel<W>, one_thread_each(threads), args, threads);
    return;
  }
  const RotaryPackPlan plan = plan_rotary_packs(args, lanes);
  visit_rotary_pack(args.x.dtype, lanes, args.interleaved, [&](auto type, auto n, auto pairing) {
    using T = decltype(type);
    if constexpr (sizeof(T) <= sizeof(W)) {
      launch(
          rotary_packs_kernel<T, W, decltype(n)::value, decltype(pairing)::value>,
          one_thread_each(plan.threads), args, plan);
    }
  });
}

void rotary(const RotaryArgs& args) {
  (args.cos.dtype == Dtype::kDouble ? launch_rotary<double> : launch_rotary<float>)(args);
}

void rotary_table_grads(const RotaryTableGradArgs& args) {
  const int lanes = rotary_lanes(args);
  const int64_t threads = args.result_rows() * args.pairs / std::max(lanes, 1);
  if (lanes == 0) {
    launch(rotary_table_general_kernel, one_thread_each(threads), args, threads);
    return;
  }
  visit_rotary_pack(args.x.dtype, lanes, args.interleaved, [&](auto type, auto n, auto pairing) {
    launch(
        rotary_table_packs_kernel<decltype(type), decltype(n)::value, decltype(pairing)::value>,
        one_thread_each(threads), args, threads);
  });
}

}  // namespace

const RotaryKernels rotary_kernels{rotary, rotary_table_grads};

}  // namespace precise::cuda
