// The rms_norm kernels. See Note [One source, many instruction sets].
//
// A row is read twice: for its sums, and then from the cache for its results. Meanwhile the next
// row is fetched.
#pragma once

#include "kernel/cpu/convert.h"
#include "kernel/cpu/sums.h"
#include "ops/rms_norm/args.h"

namespace precise::cpu::PRECISE_ISA {

// Sums in the arithmetic's type move to float64 after this many blocks of a row, or this many rows.
inline constexpr int kRmsNormRun = 32;

// One thread's work on rows of x of type `X`, and of y or its gradient of type `Y`.
template <class X, class Y>
class RmsNormRows {
 public:
  using W = opmath_t<X>;
  static constexpr bool kAllBFloat16 = std::is_same_v<X, BFloat16> && std::is_same_v<Y, BFloat16>;
  static constexpr Order kOrder = kAllBFloat16 ? Order::kEvenOdd : Order::kNatural;
  static constexpr Nans kNans = kAllBFloat16 ? Nans::kShort : Nans::kAny;

  explicit RmsNormRows(const RmsNormArgs& args)
      : size_(args.features), eps_(args.eps), weight_(round_up(size_, kBlockSize), W{1}) {
    if (args.weight.data) {
      cast_serially(args.weight, {weight_.data(), kDtypeOf<W>}, size_);
    }
    if constexpr (kAllBFloat16) {
      for (size_t i = 0; i < weight_.size(); i += kBlockSize) {
        Block<W> block = load_block<kOrder>(&weight_[i]);
        for (auto& vector : block) {
          vector = short_nans(vector);
        }
        store_block(&weight_[i], block);
      }
    }
  }

  // `ahead` is the number of bytes from this row of x to the next.
  void forward(const X* x, Y* y, int64_t ahead) const {
    const RmsNormRow<W> row = measure<false>(x, nullptr);
    const W* weight = weight_.data();
    for_each_block(size_, [=](int64_t i, auto access) PRECISE_INLINE_LAMBDA {
      prefetch(x + i, ahead);
      prefetch(y + i, kPrefetchBytes);
      Block<W> block = access.template load<kOrder>(x + i);
      for (int v = 0; v < kBlockVectors<W>; ++v) {
        block[v] = row.value(block[v], WholeBlock().load_vector(weight + i, v));
      }
      access.template store<kOrder, kNans>(y + i, block);
    });
  }

  // Either result may be null. `sums` has whole blocks, each in kOrder.
  void backward(const Y* grad, const X* x, X* grad_x, W* sums, std::array<int64_t, 2> ahead) const {
    const RmsNormRow<W> row = measure<true>(x, grad);
    const W* weight = weight_.data();
    for_each_block(size_, [=](int64_t i, auto access) PRECISE_INLINE_LAMBDA {
      prefetch(x + i, ahead[RmsNormArgs::kX]);
      prefetch(grad + i, ahead[RmsNormArgs::kGrad]);
      const Block<W> g = access.template load<kOrder>(grad + i);
      Block<W> block = access.template load<kOrder>(x + i);
      if (sums) {
        Block<W> totals = load_block(sums + i);
        for (int v = 0; v < kBlockVectors<W>; ++v) {
          totals[v] += row.weight_term(g[v], block[v]);
        }
        store_block(sums + i, totals);
      }
      if (grad_x) {
        prefetch(grad_x + i, kPrefetchBytes);
        for (int v = 0; v < kBlockVectors<W>; ++v) {
          block[v] = row.input_grad(g[v], block[v], WholeBlock().load_vector(weight + i, v));
        }
        access.template store<kOrder, kNans>(grad_x + i, block);
      }
    });
  }

 private:
  // For Nans::kShort: only the weight and a row's factors can have more bits than bfloat16.
  template <class V>
  PRECISE_INLINE static V short_nans(V value) {
    return value == value ? value : V{} + std::numeric_limits<W>::quiet_NaN();
  }

  template <bool kWithGrad>
  PRECISE_INLINE RmsNormRow<W> measure(const X* x, const Y* grad) const {
    std::array<double, 4> totals{};
    for (int64_t begin = 0; begin < size_; begin += kRmsNormRun * kBlockSize) {
      std::array<Vector<W>, 4> sums{};  // two of squares, two of products
      const int64_t size = std::min<int64_t>(size_ - begin, kRmsNormRun * kBlockSize);
      for_each_block(size, [&](int64_t offset, auto access) PRECISE_INLINE_LAMBDA {
        const int64_t i = begin + offset;
        const Block<W> block = access.template load<kOrder>(x + i);
        for (int v = 0; v < kBlockVectors<W>; ++v) {
          sums[v % 2] = multiply_add(block[v], block[v], sums[v % 2]);
        }
        if constexpr (kWithGrad) {
          const Block<W> g = access.template load<kOrder>(grad + i);
          for (int v = 0; v < kBlockVectors<W>; ++v) {
            const Vector<W> weighted = g[v] * WholeBlock().load_vector(&weight_[i], v);
            sums[2 + v % 2] = multiply_add(weighted, block[v], sums[2 + v % 2]);
          }
        }
      });
      add_each_sum(sums, totals.data());
    }
    const auto row = RmsNormRow<W>::of(totals[0] + totals[1], totals[2] + totals[3], size_, eps_);
    return {short_nans(row.scale), short_nans(row.along)};
  }

  const int64_t size_;
  const double eps_;
  std::vector<W> weight_;  // whole blocks, each in kOrder
};

// A row as an array of `T`: where it lies if it has that type, and else by way of a copy.
template <class T>
class RowAs {
 public:
  RowAs(Dtype dtype, int64_t size) : copy_(dtype == kDtypeOf<T> ? 0 : size) {}

  const T* read(AnyInput row) {
    if (copy_.empty()) {
      return row.as<T>();
    }
    cast_serially(row, {copy_.data(), kDtypeOf<T>}, copy_.size());
    return copy_.data();
  }

  template <class Fill>
  void write(AnyOutput row, const Fill& fill) {
    fill(copy_.empty() ? row.as<T>() : copy_.data());
    cast_serially({copy_.data(), kDtypeOf<T>}, row, copy_.size());
  }

 private:
  std::vector<T> copy_;
};

// Calls `f` with values of the types that the loops take for x and y. Rare mixtures of dtypes go
// through wide copies of a row, rather than through more instantiations.
template <class F>
auto visit_rms_norm(const RmsNormArgs& args, Dtype y_dtype, const F& f) {
  if (args.in_float64) {
    return f(double{}, double{});
  }
  if (args.x.dtype == Dtype::kFloat) {
    return y_dtype == Dtype::kFloat ? f(float{}, float{})
                                    : visit_narrow(y_dtype, [&](auto y) { return f(float{}, y); });
  }
  return visit_narrow(
      args.x.dtype, [&](auto x) { return y_dtype == args.x.dtype ? f(x, x) : f(x, float{}); });
}

inline std::array<int64_t, 2> bytes_to_next_row(const RmsNormArgs& args) {
  const auto& strides = args.rows.dims[0].strides;
  // Short rows are fetched several at a time.
  const int64_t rows = ceil_div(kPrefetchBytes, args.features * size_of(args.x.dtype));
  return {
      rows * strides[RmsNormArgs::kX] * size_of(args.x.dtype),
      rows * strides[RmsNormArgs::kGrad] * size_of(args.grad.dtype)};
}

template <class X, class Y>
void normalise_rows(const RmsNormArgs& args, int64_t begin, int64_t end) {
  const RmsNormRows<X, Y> rows(args);
  RowAs<X> input(args.x.dtype, args.features);
  RowAs<Y> output(args.out.dtype, args.features);
  const int64_t ahead = bytes_to_next_row(args)[RmsNormArgs::kX];
  AnyOutput out = args.out + begin * args.features;
  args.rows.for_each(begin, end, [&](const auto& at) {
    output.write(
        out, [&](Y* y) { rows.forward(input.read(args.x + at[RmsNormArgs::kX]), y, ahead); });
    out = out + args.features;
  });
}

inline void rms_norm_forward(const RmsNormArgs& args) {
  const auto kernel = visit_rms_norm(args, args.out.dtype, [](auto x, auto y) {
    return normalise_rows<decltype(x), decltype(y)>;
  });
  parallel_for(
      args.rows.count(), ceil_div(kGrainSize, args.features),
      [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
}

// Each *slot* of rows has its own sums for the weight's gradient, which are added up in order
// afterwards. The slots depend on the shape alone, so the bits do not depend on the threads.
struct RmsNormSlots {
  int64_t rows;
  int64_t count;
  int64_t width;  // of a slot's sums

  explicit RmsNormSlots(const RmsNormArgs& args) : width(round_up(args.features, kBlockSize)) {
    constexpr int64_t kMaxSlots = 128;
    const int64_t least = std::max<int64_t>(2 * kRmsNormRun, kGrainSize / args.features);
    rows = std::max(least, ceil_div(args.rows.count(), kMaxSlots));
    count = ceil_div(args.rows.count(), rows);
  }
};

template <class X, class Y>
void differentiate_slots(const RmsNormArgs& args, int64_t first_slot, int64_t end_slot) {
  using Rows = RmsNormRows<X, Y>;
  using W = typename Rows::W;
  const Rows rows(args);
  const RmsNormSlots slots(args);
  const auto ahead = bytes_to_next_row(args);
  RowAs<X> input(args.x.dtype, args.features);
  RowAs<Y> gradient(args.grad.dtype, args.features);
  RowAs<X> output(args.x.dtype, args.features);
  std::vector<W> sums(args.grad_weight.data ? slots.width : 0);

  const auto run_rows = [&](int64_t row, int64_t end) {
    args.rows.for_each(row, end, [&](const auto& at) {
      const auto run = [&](X* grad_x) {
        rows.backward(
            gradient.read(args.grad + at[RmsNormArgs::kGrad]),
            input.read(args.x + at[RmsNormArgs::kX]), grad_x, sums.empty() ? nullptr : sums.data(),
            ahead);
      };
      args.out.data ? output.write(args.out + row++ * args.features, run) : run(nullptr);
    });
  };
  for (int64_t slot = first_slot; slot < end_slot; ++slot) {
    const int64_t end = std::min((slot + 1) * slots.rows, args.rows.count());
    for (int64_t row = slot * slots.rows; row < end; row += kRmsNormRun) {
      run_rows(row, std::min(row + kRmsNormRun, end));
      for (size_t i = 0; i < sums.size(); i += kBlockSize) {
        double* totals = static_cast<double*>(args.scratch) + slot * slots.width + i;
        Block<double> block = convert_block<double>(load_block(&sums[i]));
        if constexpr (Rows::kOrder == Order::kEvenOdd) {
          block = to_natural(block);
        }
        for (int v = 0; v < kBlockVectors<double> && row > slot * slots.rows; ++v) {
          block[v] += WholeBlock().load_vector(totals, v);
        }
        store_block(totals, block);
        store_block(&sums[i], Block<W>{});
      }
    }
  }
}

inline int64_t rms_norm_scratch_bytes(const RmsNormArgs& args) {
  const RmsNormSlots slots(args);
  return slots.count * slots.width * sizeof(double);
}

inline void rms_norm_backward(const RmsNormArgs& args) {
  const auto kernel = visit_rms_norm(args, args.grad.dtype, [](auto x, auto y) {
    return differentiate_slots<decltype(x), decltype(y)>;
  });
  const RmsNormSlots slots(args);
  parallel_for(slots.count, 1, [&](int64_t begin, int64_t end) { kernel(args, begin, end); });
  if (!args.grad_weight.data) {
    return;
  }
  double* totals = static_cast<double*>(args.scratch);
  parallel_for(args.features, ceil_div(kGrainSize, slots.count), [&](int64_t begin, int64_t end) {
    add_slots(totals, slots.count, slots.width, begin, end);
    cast_serially({totals + begin, Dtype::kDouble}, args.grad_weight + begin, end - begin);
  });
}

const RmsNormKernels rms_norm_kernels{rms_norm_forward, rms_norm_backward, rms_norm_scratch_bytes};

}  // namespace precise::cpu::PRECISE_ISA
