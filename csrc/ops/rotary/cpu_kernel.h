// The rotary kernels. See Note [One source, many instruction sets].
#pragma once

#include "kernel/cpu/convert.h"
#include "ops/rotary/cpu_bounded.h"

namespace precise::cpu::PRECISE_ISA {

template <class T, class W, bool kInterleaved>
void rotate_row(const RotaryArgs& args, const T* x, const W* cos, const W* sin, T* out) {
  const RowRotation<T, W, kInterleaved> rotation{
      {args.pairs}, args.inverse ? W{-1} : W{1}, x, cos, sin, out};
  for_each_overlapping_block(args.pairs, [&](int64_t i, auto access) PRECISE_INLINE_LAMBDA {
    prefetch<2>(x + 2 * i, kPrefetchBytes);
    prefetch<2>(out + 2 * i, kPrefetchBytes);
    if (__builtin_expect(rotation.template turn<false>(i, access), false)) {
      rotation.turn_with_care(rotation, i, access);
    }
  });
  std::copy(x + 2 * args.pairs, x + args.features, out + 2 * args.pairs);
}

template <class T, class W>
constexpr auto row_rotation(bool interleaved) {
  return interleaved ? rotate_row<T, W, true> : rotate_row<T, W, false>;
}

template <class W>
void rotate_rows(const RotaryArgs& args, int64_t begin, int64_t end) {
  const auto for_each_row = [&](const auto& f) {
    args.rows.for_each(begin, end, [&](const auto& at) {
      f(args.x + at[RotaryArgs::kX], args.cos.as<W>() + at[RotaryArgs::kCos],
        args.sin.as<W>() + at[RotaryArgs::kSin], args.out + at[RotaryArgs::kOut]);
    });
  };
  if (args.x.dtype == args.out.dtype) {
    visit(args.x.dtype, [&](auto type) {
      using T = decltype(type);
      if constexpr (sizeof(T) <= sizeof(W)) {
        const auto rotation = row_rotation<T, W>(args.interleaved);
        for_each_row([&](AnyInput x, const W* cos, const W* sin, AnyOutput out) {
          rotation(args, x.as<T>(), cos, sin, out.as<T>());
        });
      }
    });
    return;
  }
  // Mixed dtypes go through a wide copy of one row, rather than through 36 more instantiations.
  std::vector<W> before(args.features);
  std::vector<W> after(args.features);
  const auto rotation = row_rotation<W, W>(args.interleaved);
  for_each_row([&](AnyInput x, const W* cos, const W* sin, AnyOutput out) {
    cast_serially(x, {before.data(), kDtypeOf<W>}, args.features);
    rotation(args, before.data(), cos, sin, after.data());
    cast_serially({after.data(), kDtypeOf<W>}, out, args.features);
  });
}

inline void rotary(const RotaryArgs& args) {
  auto kernel = args.cos.dtype == Dtype::kDouble ? rotate_rows<double> : rotate_rows<float>;
  if (args.cos.dtype == Dtype::kDouble && args.x.dtype == Dtype::kBFloat16 &&
      args.out.dtype == Dtype::kBFloat16 && BoundedRotation<false>::suits(args)) {
    kernel = args.interleaved ? BoundedRotation<true>::run : BoundedRotation<false>::run;
  }
  parallel_for(
      args.rows.count(), ceil_div(kGrainSize, args.features),
      [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
}

template <bool kInterleaved>
void add_table_terms(const double* grad, const double* x, int64_t pairs, Pair<double*> sums) {
  const PairAccess<double, kInterleaved> row{pairs};
  for_each_block(pairs, [=](int64_t i, auto access) PRECISE_INLINE_LAMBDA {
    const auto g = row.load(grad, i, access);
    const auto in = row.load(x, i, access);
    Block<double> cos = access.load(sums.a + i);
    Block<double> sin = access.load(sums.b + i);
    for (int v = 0; v < kBlockVectors<double>; ++v) {
      const auto terms = rotary_table_terms<Doubles>({g.a[v], g.b[v]}, {in.a[v], in.b[v]});
      cos[v] += terms.a;
      sin[v] += terms.b;
    }
    access.store(sums.a + i, cos);
    access.store(sums.b + i, sin);
  });
}

// One thread sums a whole row of the results, so they do not depend on the number of threads.
inline void rotary_table_grads(const RotaryTableGradArgs& args) {
  const int64_t width = 2 * args.pairs;
  const auto add_terms = args.interleaved ? add_table_terms<true> : add_table_terms<false>;
  parallel_for(
      args.result_rows(), ceil_div(kGrainSize, args.slot_rows * width),
      [&](int64_t begin, int64_t end) {
        std::vector<double> wide_grad(width);
        std::vector<double> wide_x(width);
        for (int64_t row = begin; row < end; ++row) {
          const Pair<double*> sums{
              args.grad_cos + row * args.pairs, args.grad_sin + row * args.pairs};
          std::fill_n(sums.a, args.pairs, 0.0);
          std::fill_n(sums.b, args.pairs, 0.0);
          args.for_each_term(row, [&](AnyInput grad, AnyInput x) {
            cast_serially(grad, {wide_grad.data(), Dtype::kDouble}, width);
            cast_serially(x, {wide_x.data(), Dtype::kDouble}, width);
            add_terms(wide_grad.data(), wide_x.data(), args.pairs, sums);
          });
        }
      });
}

const RotaryKernels rotary_kernels{rotary, rotary_table_grads};

}  // namespace precise::cpu::PRECISE_ISA
