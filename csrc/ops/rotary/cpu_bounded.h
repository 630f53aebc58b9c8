// The fast path for bfloat16 rows with float64 tables.
#pragma once

#include "ops/rotary/cpu_row.h"

namespace precise::cpu::PRECISE_ISA {

// Note [Turning in float32 first]
// Float64 arithmetic on bfloat16 nearly always rounds to what float32 arithmetic would. So rows
// that share their tables are turned in float32, with a bound on the error. Where both ends of that
// range round to the same bfloat16, so does the float64 result. Any other block is turned again
// exactly.
template <bool kInterleaved>
class BoundedRotation {
 public:
  static bool suits(const RotaryArgs& args) {
    const auto& along = args.rows.dims[0];
    return args.pairs >= kBlockSize && along.size >= 4 && along.strides[RotaryArgs::kCos] == 0 &&
           along.strides[RotaryArgs::kSin] == 0;
  }

  static void run(const RotaryArgs& args, int64_t begin, int64_t end) {
    std::vector<Tables> tables(ceil_div(args.pairs, kBlockSize));
    const auto& strides = args.rows.dims[0].strides;
    args.rows.for_each_run(begin, end, [&](const auto& at, int64_t count) {
      RowRotation<BFloat16, double, kInterleaved> exact{
          {args.pairs},
          args.inverse ? -1.0 : 1.0,
          args.x.as<BFloat16>() + at[RotaryArgs::kX],
          args.cos.as<double>() + at[RotaryArgs::kCos],
          args.sin.as<double>() + at[RotaryArgs::kSin],
          args.out.as<BFloat16>() + at[RotaryArgs::kOut]};
      const int64_t pairs = args.pairs;
      const auto for_each_block = [&](const auto& f) PRECISE_INLINE_LAMBDA {
        Tables* block = tables.data();
        for (int64_t i = 0; i < pairs; i += kBlockSize) {
          f(std::min(i, pairs - kBlockSize), *block++);
        }
      };
      for_each_block([&](int64_t i, Tables& block) PRECISE_INLINE_LAMBDA {
        prefetch(exact.cos + i, pairs * sizeof(double));
        prefetch(exact.sin + i, pairs * sizeof(double));
        block = narrowed(exact.cos + i, exact.sin + i, static_cast<float>(exact.sign));
      });
      for (int64_t row = 0; row < count; ++row) {
        for_each_block([&](int64_t i, const Tables& block) PRECISE_INLINE_LAMBDA {
          prefetch<2>(exact.x + 2 * i, kPrefetchBytes);
          prefetch<2>(exact.out + 2 * i, kPrefetchBytes);
          if (__builtin_expect(turn(exact.x, exact.out, i, pairs, block), false)) {
            exact.turn_with_care(exact, i, WholeBlock{});
          }
        });
        std::copy(exact.x + 2 * pairs, exact.x + args.features, exact.out + 2 * pairs);
        exact.x += strides[RotaryArgs::kX];
        exact.out += strides[RotaryArgs::kOut];
      }
    });
  }

 private:
  // One block of pairs, in the order in which `turn` finds them.
  struct alignas(PRECISE_VECTOR_BYTES) Tables {
    Block<float> cos;
    Block<float> sin;
    Block<float> reach;  // twice the larger magnitude
  };

  PRECISE_INLINE static Floats magnitude(Floats v) {
    return bits_as<Floats>(bits_as<Bits32>(v) & 0x7fffffffu);
  }

  PRECISE_INLINE static Tables narrowed(const double* cos, const double* sin, float sign) {
    const auto load = [&](const double* from) PRECISE_INLINE_LAMBDA {
      const Block<float> block = convert_block<float>(load_block(from));
      return kInterleaved ? block : to_even_odd(block);
    };
    Tables tables{load(cos), load(sin), {}};
    for (int v = 0; v < 2; ++v) {
      const Floats c = magnitude(tables.cos[v]);
      const Floats s = magnitude(tables.sin[v]);
      tables.sin[v] *= sign;
      tables.reach[v] =
          2 * (c > s ? c : s) + 0x1p-100f;  // the floor covers a table that underflows
    }
    return tables;
  }

  // Returns whether the block is in doubt.
  PRECISE_INLINE static bool turn(
      const BFloat16* x, BFloat16* out, int64_t i, int64_t pairs, const Tables& tables) {
    const std::array<int64_t, 2> at{
        kInterleaved ? 2 * i : i, kInterleaved ? 2 * i + kBlockSize : i + pairs};
    const Block<float> first = load_block<Order::kEvenOdd>(x + at[0]);
    const Block<float> second = load_block<Order::kEvenOdd>(x + at[1]);
    std::array<Pair<Bits32>, 2> rounded;
    Bits32 doubt{};
    for (int v = 0; v < 2; ++v) {
      const Block<float>& block = v == 0 ? first : second;
      const Pair<Floats> in =
          kInterleaved ? Pair<Floats>{block[0], block[1]} : Pair<Floats>{first[v], second[v]};
      const Pair<Floats> y = rotate(in, tables.cos[v], tables.sin[v]);
      // The table, the products, their sum and the ends of the range are rounded once each. The
      // bound is infinite if a product overflows, and its floor covers those that underflow.
      const Floats size = (magnitude(in.a) + magnitude(in.b)) * tables.reach[v];
      const Floats error = multiply_add(size, splat(4.125f * 0x1p-24f / 2), splat(0x1p-123f));
      const auto round = [&](Floats value) PRECISE_INLINE_LAMBDA {
        const Bits32 high = bits_as<Bits32>(value + error) + 0x8000;
        doubt |= high ^ (bits_as<Bits32>(value - error) + 0x8000);
        return high;
      };
      rounded[v] = {round(y.a), round(y.b)};
      doubt |= bits_as<Bits32>(unordered(y.a + error, y.b + error));
    }
    const auto store = [&](int k, Bits32 even, Bits32 odd) PRECISE_INLINE_LAMBDA {
      store_unaligned(out + at[k], alternate_halves(even >> 16, odd));
    };
    store(0, rounded[0].a, kInterleaved ? rounded[0].b : rounded[1].a);
    store(1, kInterleaved ? rounded[1].a : rounded[0].b, rounded[1].b);
    return any_lane(bits_as<Bits16>(doubt >> 16 != 0));
  }
};

}  // namespace precise::cpu::PRECISE_ISA
