// The unit in which CPU kernels read and write: as many elements as one vector holds of a 16-bit
// type, widened to float or double.
#pragma once

#include "kernel/cpu/isa/vector.h"
#include "kernel/rounding.h"

namespace precise::cpu::PRECISE_ISA {

inline constexpr int kBlockSize = kLanes<uint16_t>;

template <class W>
inline constexpr int kBlockVectors = kBlockSize / kLanes<W>;

template <class W>
using Block = std::array<Vector<W>, kBlockVectors<W>>;

// How a block's elements are arranged in its vectors. For bfloat16, the upper half of a float32,
// having the even elements first and then the odd ones is the cheaper order: it takes no shuffle.
enum class Order { kNatural, kEvenOdd };

template <class T>
inline constexpr Order kCheapestOrder =
    std::is_same_v<T, BFloat16> ? Order::kEvenOdd : Order::kNatural;

// Whether every NaN in a block is known to have zeros below bfloat16's bits. Any other could be
// rounded into an infinity or a zero, and takes extra instructions.
enum class Nans { kAny, kShort };

template <class Vectors>
PRECISE_INLINE Vectors to_even_odd(const Vectors& block) {
  constexpr int half = std::tuple_size_v<Vectors> / 2;
  Vectors result;
  for (int v = 0; v < half; ++v) {
    const auto [even, odd] = unzip(block[2 * v], block[2 * v + 1]);
    result[v] = even;
    result[half + v] = odd;
  }
  return result;
}

template <class Vectors>
PRECISE_INLINE Vectors to_natural(const Vectors& block) {
  constexpr int half = std::tuple_size_v<Vectors> / 2;
  Vectors result;
  for (int v = 0; v < half; ++v) {
    const auto [first, second] = zip(block[v], block[half + v]);
    result[2 * v] = first;
    result[2 * v + 1] = second;
  }
  return result;
}

template <class T>
PRECISE_INLINE Vector<opmath_t<T>> load_widened(const T* from) {
  if constexpr (std::is_same_v<T, Half>) {
    return load_halves(from);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return bits_as<Floats>(load_zero_extended(from) << 16);
  } else {
    return load_unaligned<Vector<T>>(from);
  }
}

template <Order kOrder = Order::kNatural, class T>
PRECISE_INLINE Block<opmath_t<T>> load_block(const T* from) {
  using W = opmath_t<T>;
  if constexpr (kOrder == Order::kEvenOdd && std::is_same_v<T, BFloat16>) {
    const Bits32 pairs = load_unaligned<Bits32>(from);
    return {bits_as<Floats>(pairs << 16), bits_as<Floats>(pairs & 0xffff0000)};
  } else {
    Block<W> block;
    for (int v = 0; v < kBlockVectors<W>; ++v) {
      block[v] = load_widened(from + v * kLanes<W>);
    }
    return kOrder == Order::kNatural ? block : to_even_odd(block);
  }
}

// Rounds half away from zero, then makes the ties even: they are the lanes whose low half is zero.
template <Order kOrder, Nans kNans>
PRECISE_INLINE Bits16 round_to_bfloat16(const Block<float>& block) {
  Bits32 bits[2];
  for (int v = 0; v < 2; ++v) {
    bits[v] = bits_as<Bits32>(block[v]) + 0x8000;
    if constexpr (kNans == Nans::kAny) {
      bits[v] |= bits_as<Bits32>(block[v] != block[v]);
    }
  }
  const Bits16 high = alternate_halves(bits[0] >> 16, bits[1]);
  const Bits16 low = alternate_halves(bits[0], bits[1] << 16);
  const Bits16 rounded = high & ~(bits_as<Bits16>(low == 0) & 1);
  return kOrder == Order::kEvenOdd ? rounded : unalternate(rounded);
}

template <Order kOrder = Order::kNatural, Nans kNans = Nans::kAny, class T>
PRECISE_INLINE void store_block(T* to, const Block<opmath_t<T>>& block) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store_unaligned(to, round_to_bfloat16<kOrder, kNans>(block));
  } else {
    using W = opmath_t<T>;
    const Block<W> natural = kOrder == Order::kNatural ? block : to_natural(block);
    for (int v = 0; v < kBlockVectors<W>; ++v, to += kLanes<W>) {
      if constexpr (std::is_same_v<T, Half>) {
        store_halves(to, natural[v]);
      } else {
        store_unaligned(to, natural[v]);
      }
    }
  }
}

// Going from float64 to 16 bits by way of the nearest float32 is cheap, and wrong only if that is a
// midpoint of T. So a kernel may try that first, and redo the rare block for which this returns
// true as Note [Rounding once] says. NaNs count too, which lets the first try treat them as
// Nans::kShort.
template <class T>
PRECISE_INLINE bool needs_care(const Block<float>& block) {
  // The last set bit of a float16 midpoint depends on its exponent, but is above the lowest 12.
  constexpr uint16_t kMask = std::is_same_v<T, Half> ? 0xfff : 0xffff;
  const Bits16 low = alternate_halves(
      bits_as<Bits32>(block[0]) + 0x8000, (bits_as<Bits32>(block[1]) + 0x8000) << 16);
  return any_lane(bits_as<Bits16>((low & kMask) == 0) | unordered(block[0], block[1]));
}

template <bool kToOdd>
PRECISE_INLINE Floats narrow(Doubles first, Doubles second) {
  if constexpr (kToOdd) {
    first = bits_as<Doubles>(round_to_odd(bits_as<Bits64>(first)));
    second = bits_as<Doubles>(round_to_odd(bits_as<Bits64>(second)));
  }
  return to_floats(first, second);
}

// Converts a block to the type that store_block takes for T, such that storing it amounts to a
// single rounding.
template <class T, class Vectors>
PRECISE_INLINE Block<opmath_t<T>> convert_block(const Vectors& block) {
  if constexpr (std::is_same_v<Vectors, Block<opmath_t<T>>>) {
    return block;
  } else if constexpr (std::is_same_v<T, double>) {
    const auto first = to_doubles(block[0]);
    const auto second = to_doubles(block[1]);
    return {first[0], first[1], second[0], second[1]};
  } else {
    constexpr bool kToOdd = sizeof(T) == 2;
    return {narrow<kToOdd>(block[0], block[1]), narrow<kToOdd>(block[2], block[3])};
  }
}

}  // namespace precise::cpu::PRECISE_ISA
