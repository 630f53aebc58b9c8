// Conversion between element types with a single rounding, to nearest even.
#pragma once

#include "kernel/bits.h"

namespace precise {

// Note [Rounding once]
// Hardware goes from float64 to 16 bits through float32. That rounds twice, and is wrong when the
// first rounding lands on a midpoint of the second. So we first round *to odd*: keep 13
// significant bits, and set the last of them if any dropped bit was set. With two bits more than
// float16 has, the result is on the same side of every 16-bit midpoint as the original. It is also
// exact in float32, except where both 16-bit types give zero or infinity anyway. NaN stays NaN.
inline constexpr int64_t kBitsBelowOdd = (int64_t{1} << 40) - 1;

// `Bits` holds the bits of a float64, or is a vector of such.
template <class Bits>
PRECISE_INLINE Bits round_to_odd(Bits bits) {
  constexpr uint64_t kDropped = kBitsBelowOdd;
  return (bits | ((bits & kDropped) + kDropped)) & ~kDropped;
}

template <class To, class From>
PRECISE_INLINE To round_to(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, double> && sizeof(To) == 2) {
    return To(static_cast<float>(bits_as<double>(round_to_odd(bits_as<uint64_t>(value)))));
  } else {
    return To(static_cast<opmath_t<To>>(static_cast<opmath_t<From>>(value)));
  }
}

// An array whose element type is known only at run time. It spares a template argument wherever
// a branch per access is affordable.
struct AnyInput {
  const void* data;
  Dtype dtype;

  template <class T>
  PRECISE_INLINE const T* as() const {
    return static_cast<const T*>(data);
  }

  template <class W>
  PRECISE_INLINE W load(int64_t i) const {
    switch (dtype) {
      case Dtype::kHalf:
        return round_to<W>(as<Half>()[i]);
      case Dtype::kBFloat16:
        return round_to<W>(as<BFloat16>()[i]);
      case Dtype::kFloat:
        return round_to<W>(as<float>()[i]);
      default:
        return round_to<W>(as<double>()[i]);
    }
  }

  PRECISE_INLINE AnyInput operator+(int64_t i) const {
    return {as<char>() + i * size_of(dtype), dtype};
  }
};

struct AnyOutput {
  void* data;
  Dtype dtype;

  template <class T>
  PRECISE_INLINE T* as() const {
    return static_cast<T*>(data);
  }

  template <class W>
  PRECISE_INLINE void store(int64_t i, W value) const {
    switch (dtype) {
      case Dtype::kHalf:
        as<Half>()[i] = round_to<Half>(value);
        break;
      case Dtype::kBFloat16:
        as<BFloat16>()[i] = round_to<BFloat16>(value);
        break;
      case Dtype::kFloat:
        as<float>()[i] = round_to<float>(value);
        break;
      default:
        as<double>()[i] = round_to<double>(value);
    }
  }

  PRECISE_INLINE AnyOutput operator+(int64_t i) const {
    return {as<char>() + i * size_of(dtype), dtype};
  }
};

}  // namespace precise
