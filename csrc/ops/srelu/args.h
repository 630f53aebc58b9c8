// What an SReLU kernel is given.
#pragma once

#include "kernel/rounding.h"
#include "kernel/table.h"
#include "ops/srelu/formula.h"

namespace precise {

// Note [Outer, channels, inner]
// Every call is brought to one form: in memory order, x is a dense [outer, channels, inner] array
// and the parameters vary along `channels` alone.
//
//   shared parameters     [1, 1, size]
//   NCHW, per channel     [N, C, H * W]
//   channels_last         [N * H * W, C, 1]
//   per feature           [rows, features, 1]
//
// Kernels walk it in one of two ways. By *planes*, a vector lies within one run of `inner`
// elements, and all its lanes share their parameters. By *columns*, for short runs, x is a matrix
// whose rows hold all channels, and each lane keeps to one column with parameters of its own.
//
// Parameters such as (B, 1, C) for x of shape (B, T, C) would make every element a channel. Then x
// is a row of B such arrays instead, called *samples*, each with channels of its own.
struct SreluShape {
  int64_t outer;
  int64_t channels;
  int64_t inner;

  PRECISE_INLINE int64_t size() const {
    return outer * channels * inner;
  }
};

struct SreluArgs {
  struct Parameter {
    AnyInput values;  // null for the default
    bool per_channel;
  };

  SreluShape shape;  // not empty
  AnyInput x;
  PerParameter<Parameter> parameters;
  void* out;  // y, or the gradient of x (null if unwanted); laid out like x, with its dtype

  // Backward only.
  const void* grad;                         // laid out like x, with its dtype
  bool uniform_grad;                        // `grad` is a single element that stands for all
  PerParameter<AnyOutput> parameter_grads;  // one element per channel; null if unwanted
  double* scratch;                          // null if no parameter gradient is wanted

  // `shape` is that of one sample. Parameters and their gradients are [samples, channels].
  int64_t samples = 1;

  template <class W>
  PRECISE_INLINE W parameter(int k, int64_t channel) const {
    const Parameter& p = parameters[k];
    return p.values.data ? p.values.load<W>(p.per_channel ? channel : 0)
                         : static_cast<W>(srelu_default(k));
  }

  // `sum` is what srelu_accumulate gave for parameter `k`, over all elements of `channel`.
  PRECISE_INLINE void store_parameter_grad(int k, int64_t channel, double sum) const {
    const double alpha = parameter<double>(srelu_alpha_of(k), channel);
    const double as_used = x.dtype == Dtype::kDouble ? alpha : static_cast<float>(alpha);
    parameter_grads[k].store(channel, srelu_parameter_grad(k, sum, as_used));
  }
};

// What one pass over x computes.
enum class SreluPass { kValue, kInputGrad, kAllGrads };

struct SreluKernels {
  void (*forward)(const SreluArgs&);
  void (*backward)(const SreluArgs&);
  int64_t (*scratch_size)(const SreluArgs&);  // in doubles
};

PRECISE_DECLARE_KERNELS(SreluKernels, srelu_kernels)

}  // namespace precise
