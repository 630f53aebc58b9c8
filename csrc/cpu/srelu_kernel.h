// The SReLU kernels. See Note [One source, many instruction sets] and
// Note [Outer, channels, inner].
#pragma once

#include "cpu/srelu.h"
#include "cpu/srelu_plan.h"

namespace precise::cpu::PRECISE_ISA {

// Runs the tasks of one thread.
template <class T, SreluPass kPass>
class SreluWorker {
  using W = opmath_t<T>;
  using V = Vector<W>;
  static constexpr bool kSums = kPass == SreluPass::kAllGrads;

 public:
  explicit SreluWorker(const SreluArgs& args) : args_(args), shape_(args.shape) {
    if (args.uniform_grad) {
      uniform_grad_.fill(*static_cast<const T*>(args.grad));
    }
  }

  void run_planes(const SreluPlan::Task& task) const {
    // See Note [Accuracy of the parameter gradients].
    constexpr int64_t kRunSize = kMaxNarrowTerms * kLanes<W>;

    for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
      for (int64_t channel = task.channels.begin; channel < task.channels.end; ++channel) {
        PerParameter<V> parameters;
        for (int k = 0; k < kSreluParameters; ++k) {
          parameters[k] = splat(args_.parameter<W>(k, channel));
        }
        const auto same = [&](int64_t) PRECISE_INLINE_LAMBDA { return parameters; };
        const int64_t begin = (row * shape_.channels + channel) * shape_.inner + task.inner.begin;
        const int64_t size = task.inner.size();
        if constexpr (kSums) {
          PerParameter<Doubles> totals{};
          for (int64_t done = 0; done < size; done += kRunSize) {
            PerParameter<V> sums{};
            run(begin + done, std::min(kRunSize, size - done), same,
                [&](int64_t, V grad, V x, const auto& p)
                    PRECISE_INLINE_LAMBDA { srelu_accumulate(grad, x, p, sums); });
            for (int k = 0; k < kSreluParameters; ++k) {
              totals[k] += widen(sums[k]);
            }
          }
          for (int k = 0; k < kSreluParameters; ++k) {
            slot(task, channel)[k] += sum_lanes(totals[k]);
          }
        } else {
          run(begin, size, same, nullptr);
        }
      }
    }
  }

  void run_columns(const SreluPlan::Task& task, int64_t row_channels) const {
    const int64_t width = task.channels.size() * shape_.inner;
    const int64_t padded_width = round_up(width, kBlockSize);

    Columns<W> parameters;
    for (int k = 0; k < kSreluParameters; ++k) {
      for_each_channel(task, [&](int64_t channel, int64_t column) {
        std::fill_n(&parameters[k][column], shape_.inner, args_.parameter<W>(k, channel));
      });
      std::fill(parameters[k].begin() + width, parameters[k].begin() + padded_width, W{0});
    }
    const auto run_rows = [&](Range rows, const auto& accumulate) PRECISE_INLINE_LAMBDA {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t begin = (row * row_channels + task.channels.begin) * shape_.inner;
        run(
            begin, std::min(width, shape_.size() - begin),
            [&](int64_t column) PRECISE_INLINE_LAMBDA { return load_columns(parameters, column); },
            accumulate);
      }
    };

    if constexpr (kSums) {
      Columns<W> sums;
      Columns<double> totals;
      for (int k = 0; k < kSreluParameters; ++k) {
        std::fill_n(sums[k].begin(), padded_width, W{0});
        std::fill_n(totals[k].begin(), padded_width, 0.0);
      }
      // See Note [Accuracy of the parameter gradients].
      for (int64_t row = task.rows.begin; row < task.rows.end; row += kMaxNarrowTerms) {
        run_rows(
            {row, std::min(row + kMaxNarrowTerms, task.rows.end)},
            [&](int64_t column, V grad, V x, const auto& p) PRECISE_INLINE_LAMBDA {
              PerParameter<V> sum = load_columns(sums, column);
              srelu_accumulate(grad, x, p, sum);
              for (int k = 0; k < kSreluParameters; ++k) {
                store_unaligned(&sums[k][column], sum[k]);
              }
            });
        for (int k = 0; k < kSreluParameters; ++k) {
          for (int64_t column = 0; column < padded_width; ++column) {
            totals[k][column] += std::exchange(sums[k][column], W{0});
          }
        }
      }
      for_each_channel(task, [&](int64_t channel, int64_t first) {
        PerParameter<double> total = slot(task, channel);
        for (int64_t column = first; column < first + shape_.inner; ++column) {
          for (int k = 0; k < kSreluParameters; ++k) {
            total[k] += totals[k][column];
          }
        }
        slot(task, channel) = total;
      });
    } else {
      run_rows(task.rows, nullptr);
    }
  }

 private:
  // One value per parameter and column. The padding keeps the arrays in different cache sets.
  template <class U>
  struct alignas(64) Columns : PerParameter<std::array<U, kMaxTileWidth + 64>> {};

  PRECISE_INLINE static PerParameter<V> load_columns(const Columns<W>& from, int64_t column) {
    PerParameter<V> values;
    for (int k = 0; k < kSreluParameters; ++k) {
      values[k] = load_unaligned<V>(&from[k][column]);
    }
    return values;
  }

  PRECISE_INLINE static Doubles widen(V sums) {
    if constexpr (std::is_same_v<W, float>) {
      const auto halves = to_doubles(sums);
      return halves[0] + halves[1];
    } else {
      return sums;
    }
  }

  PRECISE_INLINE static double sum_lanes(Doubles values) {
    double sum = values[0];
    for (int lane = 1; lane < kLanes<double>; ++lane) {
      sum += values[lane];
    }
    return sum;
  }

  PerParameter<double>& slot(const SreluPlan::Task& task, int64_t channel) const {
    return reinterpret_cast<PerParameter<double>*>(
        args_.scratch)[task.slot * shape_.channels + channel];
  }

  // Calls `f(channel, its first column)` across a tile.
  template <class F>
  PRECISE_INLINE void for_each_channel(const SreluPlan::Task& task, const F& f) const {
    int64_t channel = task.channels.begin;
    for (int64_t i = 0; i < task.channels.size(); ++i) {
      f(channel, i * shape_.inner);
      channel = channel + 1 == shape_.channels ? 0 : channel + 1;
    }
  }

  // The pass itself, over `size` elements from `begin` on. `parameters_at` and `accumulate` take
  // an offset from `begin`.
  template <class ParametersAt, class Accumulate>
  PRECISE_INLINE void run(
      int64_t begin,
      int64_t size,
      const ParametersAt& parameters_at,
      const Accumulate& accumulate) const {
    // Lanes past the end hold NaN, which falls in the middle piece and so adds to no sum.
    constexpr W kPadding = std::numeric_limits<W>::quiet_NaN();
    const T* x = args_.x.as<T>() + begin;
    T* out = args_.out ? static_cast<T*>(args_.out) + begin : nullptr;
    const bool streams_grad = kPass != SreluPass::kValue && !args_.uniform_grad;
    const T* grad = streams_grad ? static_cast<const T*>(args_.grad) + begin : uniform_grad_.data();
    const int64_t grad_mask = streams_grad ? -1 : 0;

    const auto body = [&](int64_t i, auto access) PRECISE_INLINE_LAMBDA {
      const Block<W> in = access.load(x + i, kPadding);
      Block<W> result;
      if constexpr (kPass != SreluPass::kValue) {
        result = access.load(grad + (i & grad_mask));
      }
      for (int v = 0; v < kBlockVectors<W>; ++v) {
        const PerParameter<V> parameters = parameters_at(i + v * kLanes<W>);
        if constexpr (kSums) {
          accumulate(i + v * kLanes<W>, result[v], in[v], parameters);
        }
        if constexpr (kPass == SreluPass::kValue) {
          result[v] = srelu_value(in[v], parameters);
        } else {
          result[v] *= srelu_slope(in[v], parameters);
        }
      }
      if (!kSums || out) {
        access.store(out + i, result);
      }
    };
    if constexpr (kSums) {
      for_each_block(size, body);
    } else {
      for_each_overlapping_block(size, body);
    }
  }

  const SreluArgs& args_;
  const SreluShape shape_;
  std::array<T, kBlockSize> uniform_grad_{};
};

template <SreluPass kPass>
void run_srelu_pass(const SreluArgs& args, const SreluPlan& plan) {
  visit(args.x.dtype, [&](auto type) {
    parallel_for(plan.tasks(), 1, [&](int64_t begin, int64_t end) {
      const SreluWorker<decltype(type), kPass> worker(args);
      for (int64_t task = begin; task < end; ++task) {
        if (plan.by_columns) {
          worker.run_columns(plan[task], plan.channels.size);
        } else {
          worker.run_planes(plan[task]);
        }
      }
    });
  });
}

inline void srelu_forward(const SreluArgs& args) {
  run_srelu_pass<SreluPass::kValue>(args, plan_srelu(args.shape, /*with_sums=*/false));
}

// The scratch array is [slots, channels, kSreluParameters].
inline int64_t srelu_scratch_size(const SreluArgs& args) {
  return plan_srelu(args.shape, /*with_sums=*/true).slots() * args.shape.channels *
         kSreluParameters;
}

inline void srelu_backward(const SreluArgs& args) {
  const SreluPlan plan = plan_srelu(args.shape, /*with_sums=*/args.scratch != nullptr);
  if (!args.scratch) {
    run_srelu_pass<SreluPass::kInputGrad>(args, plan);
    return;
  }
  const int64_t slot_size = args.shape.channels * kSreluParameters;
  std::fill_n(args.scratch, plan.slots() * slot_size, 0.0);
  run_srelu_pass<SreluPass::kAllGrads>(args, plan);

  parallel_for(slot_size, ceil_div(kGrainSize, plan.slots()), [&](int64_t begin, int64_t end) {
    for (int64_t slot = 1; slot < plan.slots(); ++slot) {
      for (int64_t i = begin; i < end; ++i) {
        args.scratch[i] += args.scratch[slot * slot_size + i];
      }
    }
    for (int64_t i = begin; i < end; ++i) {
      const int k = i % kSreluParameters;
      if (args.parameter_grads[k].data) {
        args.store_parameter_grad(k, i / kSreluParameters, args.scratch[i]);
      }
    }
  });
}

const SreluKernels srelu_kernels{srelu_forward, srelu_backward, srelu_scratch_size};

}  // namespace precise::cpu::PRECISE_ISA
