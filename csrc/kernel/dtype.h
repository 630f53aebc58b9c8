// The element types that kernels know, and what every formula header needs.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

// Formulas are always inlined: see Note [One source, many instruction sets].
#ifdef __CUDACC__
#define PRECISE_INLINE __host__ __device__ __forceinline__
#else
#define PRECISE_INLINE inline __attribute__((always_inline))
#endif

namespace precise {

using c10::BFloat16;
using c10::Half;

enum class Dtype : int8_t { kHalf, kBFloat16, kFloat, kDouble };

// The narrowest type in which arithmetic on T is done.
template <class T>
using opmath_t = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
inline constexpr Dtype kDtypeOf = std::is_same_v<T, Half>       ? Dtype::kHalf
                                  : std::is_same_v<T, BFloat16> ? Dtype::kBFloat16
                                  : std::is_same_v<T, float>    ? Dtype::kFloat
                                                                : Dtype::kDouble;

constexpr int64_t size_of(Dtype dtype) {
  return dtype == Dtype::kDouble ? 8 : dtype == Dtype::kFloat ? 4 : 2;
}

// Calls `f` with a value of the type that `dtype` names.
template <class F>
auto visit(Dtype dtype, const F& f) {
  switch (dtype) {
    case Dtype::kHalf:
      return f(Half{});
    case Dtype::kBFloat16:
      return f(BFloat16{});
    case Dtype::kFloat:
      return f(float{});
    default:
      return f(double{});
  }
}

// The same, for a `dtype` that is known to have 16 bits.
template <class F>
auto visit_narrow(Dtype dtype, const F& f) {
  return dtype == Dtype::kHalf ? f(Half{}) : f(BFloat16{});
}

}  // namespace precise
