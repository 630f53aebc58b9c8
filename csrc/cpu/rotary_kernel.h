// The rotary kernels. See Note [One source, many instruction sets].
#pragma once

#include "cpu/cast_kernel.h"
#include "cpu/rotary.h"

namespace precise::cpu::PRECISE_ISA {

// Picks lanes from the concatenation of `first` and `second`.
template <int... kIndex, class V>
PRECISE_INLINE V shuffle(V first, V second) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, kIndex...);
#else
  return __builtin_shuffle(first, second, decltype(first < second){kIndex...});
#endif
}

// (a0 b0 a1 b1), (a2 b2 a3 b3) -> (a0 a1 a2 a3), (b0 b1 b2 b3)
template <class V, int... kLane>
PRECISE_INLINE Pair<V> unzip(V first, V second, std::integer_sequence<int, kLane...>) {
  return {shuffle<2 * kLane...>(first, second), shuffle<2 * kLane + 1 ...>(first, second)};
}

// The inverse of unzip.
template <class V, int... kLane>
PRECISE_INLINE Pair<V> zip(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr int n = sizeof...(kLane);
  return {
      shuffle<kLane / 2 + kLane % 2 * n...>(a, b),
      shuffle<(n + kLane) / 2 + kLane % 2 * n...>(a, b)};
}

// Reads and writes the block of pairs that starts at pair `i` of a row.
template <class T, bool kInterleaved>
struct PairAccess {
  using W = opmath_t<T>;
  static constexpr int n = kBlockVectors<W>;
  static constexpr std::make_integer_sequence<int, kLanes<W>> lanes{};

  int64_t pairs;

  template <class Access>
  PRECISE_INLINE Pair<Block<W>> load(const T* row, int64_t i, Access access) const {
    if constexpr (kInterleaved) {
      const auto [head, tail] = halves(access);
      const Block<W> raw[] = {head.load(row + 2 * i), tail.load(row + 2 * i + kBlockSize)};
      Pair<Block<W>> x;
      for (int v = 0; v < n; ++v) {
        const Block<W>& from = raw[2 * v / n];
        const auto [a, b] = unzip(from[2 * v % n], from[2 * v % n + 1], lanes);
        x.a[v] = a;
        x.b[v] = b;
      }
      return x;
    } else {
      return {access.load(row + i), access.load(row + pairs + i)};
    }
  }

  template <class Access>
  PRECISE_INLINE void store(T* row, int64_t i, Access access, const Pair<Block<W>>& y) const {
    if constexpr (kInterleaved) {
      Block<W> raw[2];
      for (int v = 0; v < n; ++v) {
        const auto [first, second] = zip(y.a[v], y.b[v], lanes);
        raw[2 * v / n][2 * v % n] = first;
        raw[2 * v / n][2 * v % n + 1] = second;
      }
      const auto [head, tail] = halves(access);
      head.store(row + 2 * i, raw[0]);
      tail.store(row + 2 * i + kBlockSize, raw[1]);
    } else {
      access.store(row + i, y.a);
      access.store(row + pairs + i, y.b);
    }
  }

 private:
  // A block of interleaved pairs spans two blocks of elements.
  PRECISE_INLINE static Pair<WholeBlock> halves(WholeBlock) {
    return {};
  }

  PRECISE_INLINE static Pair<PartialBlock> halves(PartialBlock access) {
    const int64_t head = std::min<int64_t>(2 * access.size, kBlockSize);
    return {{head}, {2 * access.size - head}};
  }
};

template <class T, class W, bool kInterleaved>
void rotate_row(const RotaryArgs& args, const T* x, const W* cos, const W* sin, T* out) {
  const PairAccess<T, kInterleaved> row{args.pairs};
  const W sign = args.inverse ? -1 : 1;
  for_each_overlapping_block(args.pairs, [=](int64_t i, auto access) PRECISE_INLINE_LAMBDA {
    const auto narrow = row.load(x, i, access);
    Block<W> a = convert_block<W>(narrow.a);
    Block<W> b = convert_block<W>(narrow.b);
    const Block<W> c = access.load(cos + i);
    const Block<W> s = access.load(sin + i);
    for (int v = 0; v < kBlockVectors<W>; ++v) {
      const auto y = rotate<Vector<W>>({a[v], b[v]}, c[v], s[v] * sign);
      a[v] = y.a;
      b[v] = y.b;
    }
    row.store(out, i, access, {convert_block<T>(a), convert_block<T>(b)});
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
  const auto kernel = args.cos.dtype == Dtype::kDouble ? rotate_rows<double> : rotate_rows<float>;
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

// One thread sums a whole table row, so the result does not depend on the number of threads.
inline void rotary_table_grads(const RotaryTableGradArgs& args) {
  constexpr int kGrad = RotaryTableGradArgs::kGrad;
  constexpr int kX = RotaryTableGradArgs::kX;
  const int64_t width = 2 * args.pairs;
  const int64_t terms = args.summed.count();
  const auto add_terms = args.interleaved ? add_table_terms<true> : add_table_terms<false>;
  parallel_for(
      args.kept.count(), ceil_div(kGrainSize, terms * width), [&](int64_t begin, int64_t end) {
        std::vector<double> grad(width);
        std::vector<double> x(width);
        for (int64_t row = begin; row < end; ++row) {
          const auto base = args.kept.offsets(row);
          const Pair<double*> sums{
              args.grad_cos + row * args.pairs, args.grad_sin + row * args.pairs};
          std::fill_n(sums.a, args.pairs, 0.0);
          std::fill_n(sums.b, args.pairs, 0.0);
          args.summed.for_each(0, terms, [&](const auto& at) {
            cast_serially(
                args.grad + base[kGrad] + at[kGrad], {grad.data(), Dtype::kDouble}, width);
            cast_serially(args.x + base[kX] + at[kX], {x.data(), Dtype::kDouble}, width);
            add_terms(grad.data(), x.data(), args.pairs, sums);
          });
        }
      });
}

const RotaryKernels rotary_kernels{rotary, rotary_table_grads};

}  // namespace precise::cpu::PRECISE_ISA
