// The compiler's vector types at this instruction set's width. They have the usual arithmetic,
// comparison and ?: operators, so the formulas in math/ take them as they are.
#pragma once

#include "kernel/bits.h"

namespace precise::cpu::PRECISE_ISA {

using Floats = float __attribute__((vector_size(PRECISE_VECTOR_BYTES)));
using Doubles = double __attribute__((vector_size(PRECISE_VECTOR_BYTES)));
using Bits16 = uint16_t __attribute__((vector_size(PRECISE_VECTOR_BYTES)));
using Bits32 = uint32_t __attribute__((vector_size(PRECISE_VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(PRECISE_VECTOR_BYTES)));
using Bits64 = uint64_t __attribute__((vector_size(PRECISE_VECTOR_BYTES)));

template <class W>
using Vector = std::conditional_t<std::is_same_v<W, float>, Floats, Doubles>;

template <class W>
inline constexpr int kLanes = PRECISE_VECTOR_BYTES / sizeof(W);

template <class V>
PRECISE_INLINE V load_unaligned(const void* from) {
  V value;
  memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
PRECISE_INLINE void store_unaligned(void* to, V value) {
  memcpy(to, &value, sizeof(V));
}

template <class W>
PRECISE_INLINE Vector<W> splat(W value) {
  return value - Vector<W>{};  // adding zero would lose the sign of -0.0
}

// Makes the compiler load `value` once. It would rather fold the load into each instruction that
// uses it, which made the SReLU column loops half as slow again on Zen 3.
template <class V>
PRECISE_INLINE V in_register(V value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#endif
  return value;
}

// Lane i of the result is lane kPick(i, lanes) of the concatenation of `first` and `second`.
template <int (*kPick)(int, int), class V, int... kLane>
PRECISE_INLINE V shuffle(V first, V second, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, kPick(kLane, sizeof...(kLane))...);
#else
  return __builtin_shuffle(
      first, second, decltype(first < second){kPick(kLane, sizeof...(kLane))...});
#endif
}

template <int (*kPick)(int, int), class V>
PRECISE_INLINE V shuffle(V first, V second) {
  return shuffle<kPick>(
      first, second, std::make_integer_sequence<int, sizeof(V) / sizeof(first[0])>{});
}

template <int kParity>
constexpr int pick_every_other(int lane, int /*lanes*/) {
  return 2 * lane + kParity;
}

template <int kHalf>
constexpr int pick_in_turn(int lane, int lanes) {
  return (kHalf * lanes + lane) / 2 + lane % 2 * lanes;
}

constexpr int pick_in_place(int lane, int lanes) {
  return lane + lane % 2 * lanes;
}

// (a0 b0 a1 b1), (a2 b2 a3 b3) -> (a0 a1 a2 a3), (b0 b1 b2 b3)
template <class V>
PRECISE_INLINE std::array<V, 2> unzip(V first, V second) {
  return {shuffle<pick_every_other<0>>(first, second), shuffle<pick_every_other<1>>(first, second)};
}

// The inverse of unzip.
template <class V>
PRECISE_INLINE std::array<V, 2> zip(V a, V b) {
  return {shuffle<pick_in_turn<0>>(a, b), shuffle<pick_in_turn<1>>(a, b)};
}

// In each 32-bit lane, the low half from `low` and the high half from `high`.
PRECISE_INLINE Bits16 alternate_halves(Bits32 low, Bits32 high) {
  return shuffle<pick_in_place>(bits_as<Bits16>(low), bits_as<Bits16>(high));
}

}  // namespace precise::cpu::PRECISE_ISA
