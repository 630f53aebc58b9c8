// What an adamw_ kernel is given.
#pragma once

#include "kernel/rounding.h"
#include "kernel/table.h"
#include "ops/adamw/formula.h"

namespace precise {

// One parameter. Its arrays are dense, and laid out alike.
struct AdamwTensor {
  void* param;
  const void* grad;
  int16_t* remainder;  // see Note [Codes]
  void* exp_avg;
  void* exp_avg_sq;
  void* max_exp_avg_sq;  // null without amsgrad
  const float* step;
  int64_t size;  // positive
  int64_t id;
  uint32_t first_index;  // for the noise
};

// The parameter has 16 bits, the gradient its dtype or float32, and the moments bfloat16 or
// float32.
struct AdamwDtypes {
  Dtype param;
  bool wide_grad;
  bool wide_moments;

  bool operator==(const AdamwDtypes& other) const {
    return param == other.param && wide_grad == other.wide_grad &&
           wide_moments == other.wide_moments;
  }

  // Calls `f` with a value of each of the three types.
  template <class F>
  auto visit(const F& f) const {
    return visit_narrow(param, [&](auto type) {
      const auto with_grad = [&](auto grad) {
        return wide_moments ? f(type, grad, float{}) : f(type, grad, BFloat16{});
      };
      return wide_grad ? with_grad(float{}) : with_grad(type);
    });
  }
};

// What all parameters of a call share. Pointers are to the device, so that the host never waits.
struct AdamwScalars {
  AdamwOptions options;
  double lr;           // unless `device_lr` is set
  AnyInput device_lr;  // these three may be null
  const float* grad_scale;
  const float* found_inf;

  PRECISE_INLINE bool skips() const {
    return found_inf && *found_inf != 0;
  }

  PRECISE_INLINE AdamwStep step_of(const AdamwTensor& tensor) const {
    return AdamwStep::of(
        options, device_lr.data ? device_lr.load<double>(0) : lr, grad_scale ? *grad_scale : 1,
        static_cast<int64_t>(*tensor.step), tensor.id);
  }
};

struct AdamwArgs {
  AdamwScalars scalars;
  AdamwDtypes dtypes;
  const AdamwTensor* tensors;  // on the host
  int64_t count;               // positive
};

struct AdamwKernels {
  void (*step)(const AdamwArgs&);
};

PRECISE_DECLARE_KERNELS(AdamwKernels, adamw_kernels)

}  // namespace precise
