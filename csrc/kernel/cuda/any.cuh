// Packs of arrays whose dtype is known only at run time. All threads take the same branch, but they
// wait for each load, so this is for stores, cached operands and rare dtypes.
#pragma once

#include "kernel/cuda/kernel.cuh"

namespace precise::cuda {

// Calls `f` with a value of the type that `dtype` names, which is no wider than `W`.
template <class W, class F>
__device__ __forceinline__ void visit_on_device(Dtype dtype, const F& f) {
  if (dtype == Dtype::kBFloat16) {
    f(BFloat16{});
  } else if (dtype == Dtype::kHalf) {
    f(Half{});
  } else if (dtype == Dtype::kFloat || std::is_same_v<W, float>) {
    f(float{});
  } else {
    f(W{});
  }
}

// Lanes outside the span are zero.
template <class W, int N>
__device__ __forceinline__ std::array<W, N> load_any(
    AnyInput array, const Span<N>& span, bool aligned) {
  std::array<W, N> wide;
  visit_on_device<W>(array.dtype, [&](auto type) {
    const auto lanes = span.load(array.as<decltype(type)>(), aligned).lanes();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      wide[i] = round_to<W>(lanes[i]);
    }
  });
  return wide;
}

template <int N, class Lanes>
__device__ __forceinline__ void store_any(
    AnyOutput array, const Span<N>& span, bool aligned, const Lanes& wide) {
  visit_on_device<typename Lanes::value_type>(array.dtype, [&](auto type) {
    using T = decltype(type);
    std::array<T, N> lanes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      lanes[i] = round_to<T>(wide[i]);
    }
    span.store(array.as<T>(), aligned, lanes);
  });
}

// In place of an element type, as a kernel's template argument.
struct AnyDtype {};

template <class T, class W, int N>
using PackAs = Pack<std::conditional_t<std::is_same_v<T, AnyDtype>, W, T>, N>;

// A pack of the array's own type `T`, or of `W` if that is AnyDtype.
template <class T, class W, int N>
__device__ __forceinline__ PackAs<T, W, N> load_as(
    AnyInput array, const Span<N>& span, bool aligned) {
  if constexpr (std::is_same_v<T, AnyDtype>) {
    return Pack<W, N>::of(load_any<W>(array, span, aligned));
  } else {
    return span.load(array.as<T>(), aligned);
  }
}

}  // namespace precise::cuda
