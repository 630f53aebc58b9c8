// Arrays for calling kernels without torch.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "check.h"
#include "kernel/rounding.h"

using namespace precise;

inline std::mt19937_64 engine;

template <class T>
T pick(std::initializer_list<T> options) {
  return options.begin()[engine() % options.size()];
}

inline Dtype narrow_dtype() {
  return pick({Dtype::kHalf, Dtype::kBFloat16});
}

inline Dtype any_dtype() {
  return pick({Dtype::kHalf, Dtype::kBFloat16, Dtype::kFloat, Dtype::kDouble});
}

enum class Values {
  // Small multiples of 1/4, so that arithmetic on them is exact in any order.
  kExact,
  // Values that need rounding: midpoints, subnormals, infinities and NaNs among them.
  kAwkward
};

// Ends where its allocation does, so that the sanitizers see any stray access. Sometimes
// misaligned.
class Array {
 public:
  Array(int64_t size, Dtype dtype, Values values = Values::kExact) : size_(size) {
    const int64_t skipped = engine() % 8 == 0;
    bytes_.reset(static_cast<char*>(operator new((skipped + size) * size_of(dtype), kAlignment)));
    out = AnyOutput{bytes_.get(), dtype} + skipped;
    in = {out.data, dtype};
    for (int64_t i = 0; i < size; ++i) {
      values == Values::kExact ? out.store(i, static_cast<int>(engine() % 17 - 8) / 4.0f)
                               : store_awkward(i);
    }
  }

  double operator[](int64_t i) const {
    return in.load<double>(i);
  }

  bool holds(int64_t i, double value) const {
    return visit(in.dtype, [&](auto type) {
      return (*this)[i] == round_to<double>(round_to<decltype(type)>(value));
    });
  }

  // Appends the bits of each element. All NaNs count as one.
  void append_bits(std::vector<uint64_t>& bits) const {
    for (int64_t i = 0; i < size_; ++i) {
      bits.push_back(std::isnan((*this)[i]) ? ~uint64_t{0} : bits_as<uint64_t>((*this)[i]));
    }
  }

  AnyInput in;
  AnyOutput out;

 private:
  static constexpr std::align_val_t kAlignment{64};  // as torch's allocator gives

  struct Free {
    void operator()(char* bytes) const {
      operator delete(bytes, kAlignment);
    }
  };

  // A quarter have random bits. The others have few bits, so that many are midpoints, or lie just
  // beside such a number.
  void store_awkward(int64_t i) {
    if (const uint64_t bits = engine(); engine() % 4 == 0) {
      std::memcpy((out + i).data, &bits, size_of(out.dtype));
      return;
    }
    const double few_bits = std::ldexp(static_cast<int>(engine() % 8192) - 4096, -11);
    const double nudge = (static_cast<int>(engine() % 3) - 1) * 0x1p-40;
    const double scale = engine() % 8 != 0 ? 1 : engine() % 2 ? 0x1p-18 : 0x1p15;
    out.store(i, (few_bits + nudge) * scale);
  }

  int64_t size_;
  std::unique_ptr<char, Free> bytes_;
};

// More than 2^31 packs of a 16-bit type, so that neither an element nor a pack has a 32-bit index.
inline constexpr int64_t kHuge = (int64_t{1} << 34) + (1 << 16);
inline constexpr int64_t kTail = 1024;

// Zeros, but for the last `kTail` elements. It is address space only, until a page is touched.
template <class T>
class HugeArray {
 public:
  HugeArray(int64_t size, float tail) : size_(size) {
    void* pages = mmap(
        nullptr, size * sizeof(T), PROT_READ | PROT_WRITE,
        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    check(pages != MAP_FAILED, "mmap");
    data = static_cast<T*>(pages);
    in = {data, kDtypeOf<T>};
    out = {data, kDtypeOf<T>};
    std::fill(end() - std::min(size, kTail), end(), T(tail));
  }

  HugeArray(const HugeArray&) = delete;

  ~HugeArray() {
    munmap(data, size_ * sizeof(T));
  }

  T* end() const {
    return data + size_;
  }

  bool ends_in(float value, int64_t count = kTail) const {
    return std::all_of(end() - std::min(size_, count), end(), [&](float v) { return v == value; });
  }

  T* data;
  AnyInput in;
  AnyOutput out;

 private:
  int64_t size_;
};
