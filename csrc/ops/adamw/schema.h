#pragma once

#include "core/checks.h"
#include "ops/adamw/formula.h"

namespace precise {

// A call's arguments. Each list has one entry per parameter.
struct AdamwCall {
  at::TensorList params;
  at::TensorList grads;
  at::TensorList remainders;
  at::TensorList exp_avgs;
  at::TensorList exp_avg_sqs;
  at::TensorList max_exp_avg_sqs;  // empty without amsgrad
  at::TensorList steps;
  const Tensor& lr;
  c10::IntArrayRef ids;
  c10::IntArrayRef offsets;
  AdamwOptions options;
  const Tensor& grad_scale;  // these two may be undefined
  const Tensor& found_inf;
};

// This is also the Meta kernel.
void check_adamw(const AdamwCall& call);

// Gives a kernel that takes an AdamwCall the signature of the schema.
template <class Kernel>
auto adamw_kernel(Kernel kernel) {
  using List = at::TensorList;
  return [kernel](
             List params, List grads, List remainders, List exp_avgs, List exp_avg_sqs,
             List max_exp_avg_sqs, List steps, const Tensor& lr, c10::IntArrayRef ids,
             c10::IntArrayRef offsets, double beta1, double beta2, double eps, double weight_decay,
             bool maximize, int64_t seed, const OptionalTensor& grad_scale,
             const OptionalTensor& found_inf) {
    kernel(
        AdamwCall{
            params,
            grads,
            remainders,
            exp_avgs,
            exp_avg_sqs,
            max_exp_avg_sqs,
            steps,
            lr,
            ids,
            offsets,
            {beta1, beta2, eps, weight_decay, maximize, seed},
            or_undefined(grad_scale),
            or_undefined(found_inf)});
  };
}

}  // namespace precise
