// The unit in which CPU kernels read and write: as many elements as one vector holds of a 16-bit
// type, widened to float or double.
#pragma once

#include "cpu/isa/vector.h"
#include "math/cast.h"

namespace precise::cpu::PRECISE_ISA {

inline constexpr int kBlockSize = kLanes<uint16_t>;

template <class W>
inline constexpr int kBlockVectors = kBlockSize / kLanes<W>;

template <class W>
using Block = std::array<Vector<W>, kBlockVectors<W>>;

template <class W>
PRECISE_INLINE Vector<W> splat(W value) {
  return value - Vector<W>{};  // adding zero would lose the sign of -0.0
}

// The upper 16 bits of each lane become the nearest bfloat16, ties to even.
PRECISE_INLINE Bits32 round_to_bfloat16(Floats values) {
  const Bits32 bits = bits_as<Bits32>(values);
  return (bits + 0x7fff + ((bits >> 16) & 1)) | bits_as<Bits32>(values != values);
}

template <class T>
PRECISE_INLINE Block<opmath_t<T>> load_block(const T* from) {
  using W = opmath_t<T>;
  Block<W> block;
  for (int v = 0; v < kBlockVectors<W>; ++v, from += kLanes<W>) {
    if constexpr (std::is_same_v<T, Half>) {
      block[v] = load_halves(from);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      block[v] = bits_as<Floats>(load_zero_extended(from) << 16);
    } else {
      block[v] = load_unaligned<Vector<W>>(from);
    }
  }
  return block;
}

template <class T>
PRECISE_INLINE void store_block(T* to, const Block<opmath_t<T>>& block) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store_unaligned(to, upper_halves(round_to_bfloat16(block[0]), round_to_bfloat16(block[1])));
  } else if constexpr (std::is_same_v<T, Half>) {
    store_halves(to, block[0]);
    store_halves(to + kLanes<float>, block[1]);
  } else {
    for (int v = 0; v < kBlockVectors<T>; ++v) {
      store_unaligned(to + v * kLanes<T>, block[v]);
    }
  }
}

// Converts a block to the type that store_block takes for T, such that storing it amounts to a
// single rounding. See Note [Rounding once].
template <class T, class From>
PRECISE_INLINE Block<opmath_t<T>> convert_block(const From& block) {
  if constexpr (std::is_same_v<From, Block<opmath_t<T>>>) {
    return block;
  } else if constexpr (std::is_same_v<T, double>) {
    const auto first = to_doubles(block[0]);
    const auto second = to_doubles(block[1]);
    return {first[0], first[1], second[0], second[1]};
  } else {
    Block<double> wide = block;
    if constexpr (sizeof(T) == 2) {
      for (Doubles& v : wide) {
        v = bits_as<Doubles>(round_to_odd(bits_as<Bits64>(v)));
      }
    }
    return {to_floats(wide[0], wide[1]), to_floats(wide[2], wide[3])};
  }
}

// A kernel's body is written once and reaches memory through one of these two.
struct WholeBlock {
  template <class T>
  PRECISE_INLINE auto load(const T* from, opmath_t<T> /*padding*/ = 0) const {
    return load_block(from);
  }

  template <class T>
  PRECISE_INLINE void store(T* to, const Block<opmath_t<T>>& block) const {
    store_block(to, block);
  }
};

struct PartialBlock {
  int64_t size;

  template <class T>
  PRECISE_INLINE auto load(const T* from, opmath_t<T> padding = 0) const {
    std::array<T, kBlockSize> padded;
    padded.fill(T(padding));
    std::copy_n(from, size, padded.begin());
    return load_block(padded.data());
  }

  template <class T>
  PRECISE_INLINE void store(T* to, const Block<opmath_t<T>>& block) const {
    std::array<T, kBlockSize> padded;
    store_block(padded.data(), block);
    std::copy_n(padded.begin(), size, to);
  }
};

// Calls `body(offset, access)` for each block of [0, size).
template <class Body>
PRECISE_INLINE void for_each_block(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kBlockSize <= size; i += kBlockSize) {
    body(i, WholeBlock{});
  }
  if (i < size) {
    body(i, PartialBlock{size - i});
  }
}

// The same, for a body that may see an element twice. The last block then overlaps the one before
// it, which is much cheaper than a partial block.
template <class Body>
PRECISE_INLINE void for_each_overlapping_block(int64_t size, const Body& body) {
  if (size >= kBlockSize) {
    for (int64_t i = 0; i < size; i += kBlockSize) {
      body(std::min(i, size - kBlockSize), WholeBlock{});
    }
  } else if (size > 0) {
    body(0, PartialBlock{size});
  }
}

}  // namespace precise::cpu::PRECISE_ISA

// For the lambdas given to the two loops above.
#define PRECISE_INLINE_LAMBDA __attribute__((always_inline))
