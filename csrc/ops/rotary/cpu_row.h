// Turning one block of a row, in the arithmetic that the op promises.
#pragma once

#include "kernel/cpu/loop.h"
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

}  // namespace precise::cpu::PRECISE_ISA
