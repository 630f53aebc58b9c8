// The rotary kernels. See Note [One source, many instruction sets].
#pragma once

#include "kernel/cpu/convert.h"
#include "ops/rotary/args.h"

namespace precise::cpu::PRECISE_ISA {

// Reads and writes the block of pairs that starts at pair `i` of a row.
template <class T, bool kInterleaved>
struct PairAccess {
  using Pairs = Pair<Block<opmath_t<T>>>;

  int64_t pairs;

  template <class Access>
  PRECISE_INLINE Pairs load(const T* row, int64_t i, Access access) const {
    if constexpr (kInterleaved) {
      const auto [head, tail] = spanned(access);
      return exchange_halves(
          {head.template load<Order::kEvenOdd>(row + 2 * i),
           tail.template load<Order::kEvenOdd>(row + 2 * i + kBlockSize)});
    } else {
      return {access.load(row + i), access.load(row + pairs + i)};
    }
  }

  template <Nans kNans, class Access>
  PRECISE_INLINE void store(T* row, int64_t i, Access access, const Pairs& y) const {
    if constexpr (kInterleaved) {
      const auto [head, tail] = spanned(access);
      const Pairs blocks = exchange_halves(y);
      head.template store<Order::kEvenOdd, kNans>(row + 2 * i, blocks.a);
      tail.template store<Order::kEvenOdd, kNans>(row + 2 * i + kBlockSize, blocks.b);
    } else {
      access.template store<Order::kNatural, kNans>(row + i, y.a);
      access.template store<Order::kNatural, kNans>(row + pairs + i, y.b);
    }
  }

  // Goes between two blocks in even-odd order and their even and their odd elements, either way.
  PRECISE_INLINE static Pairs exchange_halves(const Pairs& blocks) {
    constexpr int half = kBlockVectors<opmath_t<T>> / 2;
    Pairs result = blocks;
    for (int v = 0; v < half; ++v) {
      result.a[half + v] = blocks.b[v];
      result.b[v] = blocks.a[half + v];
    }
    return result;
  }

 private:
  // A block of interleaved pairs spans two blocks of elements.
  PRECISE_INLINE static Pair<WholeBlock> spanned(WholeBlock) {
    return {};
  }

  PRECISE_INLINE static Pair<PartialBlock> spanned(PartialBlock access) {
    const int64_t head = std::min<int64_t>(2 * access.size, kBlockSize);
    return {{head}, {2 * access.size - head}};
  }
};

template <class T, class W, bool kInterleaved>
struct RowRotation {
  static constexpr bool kRoundsTwice = sizeof(T) == 2 && sizeof(W) == 8;

  PairAccess<T, kInterleaved> row;
  W sign;  // of sin
  const T* x;
  const W* cos;
  const W* sin;
  T* out;

  // Turns the block that starts at pair `i`. Returns whether it has to be turned again, with care.
  template <bool kCareful, class Access>
  PRECISE_INLINE bool turn(int64_t i, Access access) const {
    const auto turn_vector = [&](int v, Vector<W> a, Vector<W> b) PRECISE_INLINE_LAMBDA {
      return rotate<Vector<W>>(
          {a, b}, in_register(access.load_vector(cos + i, v)),
          access.load_vector(sin + i, v) * sign);
    };
    auto block = row.load(x, i, access);
    for (int v = 0; v < kBlockVectors<opmath_t<T>>; ++v) {
      if constexpr (std::is_same_v<W, opmath_t<T>>) {
        const auto y = turn_vector(v, block.a[v], block.b[v]);
        block.a[v] = y.a;
        block.b[v] = y.b;
      } else {
        const auto a = to_doubles(block.a[v]);
        const auto b = to_doubles(block.b[v]);
        const auto first = turn_vector(2 * v, a[0], b[0]);
        const auto second = turn_vector(2 * v + 1, a[1], b[1]);
        block.a[v] = narrow<kCareful>(first.a, second.a);
        block.b[v] = narrow<kCareful>(first.b, second.b);
      }
    }
    if constexpr (kRoundsTwice && !kCareful) {
      row.template store<Nans::kShort>(out, i, access, block);
      const auto stored = kInterleaved ? row.exchange_halves(block) : block;
      return needs_care<T>(stored.a) || needs_care<T>(stored.b);
    } else {
      row.template store<Nans::kAny>(out, i, access, block);
      return false;
    }
  }

  template <class Access>
  __attribute__((noinline)) static void turn_with_care(RowRotation self, int64_t i, Access access) {
    self.template turn<kRoundsTwice>(i, access);
  }
};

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
