// Elementwise results have the same bits on every instruction set and in the emulated CUDA kernels,
// for inputs that need rounding: midpoints, subnormals, infinities and NaNs among them.
#include <cmath>
#include <random>

#include "backends.h"
#include "check.h"

namespace {

using namespace precise;

constexpr Dtype kDtypes[] = {Dtype::kHalf, Dtype::kBFloat16, Dtype::kFloat, Dtype::kDouble};
constexpr int64_t kRows = 9, kPairs = 83, kColumns = 2 * kPairs, kSize = kRows * kColumns;

std::mt19937_64 engine;

// Room for kSize elements of any dtype.
using Storage = std::vector<double>;

Storage awkward_values(Dtype dtype) {
  Storage storage(kSize);
  for (double& word : storage) {
    word = bits_as<double>(engine());
  }
  for (int64_t i = 0; i < kSize; ++i) {
    // A quarter keep their random bits. The others have few bits, so that many are midpoints, or
    // lie just beside such a number.
    if (engine() % 4 != 0) {
      const double few_bits = std::ldexp(static_cast<int>(engine() % 8192) - 4096, -11);
      const double nudge = (static_cast<int>(engine() % 3) - 1) * 0x1p-40;
      const double scale = engine() % 8 != 0 ? 1 : engine() % 2 ? 0x1p-18 : 0x1p15;
      AnyOutput{storage.data(), dtype}.store(i, (few_bits + nudge) * scale);
    }
  }
  return storage;
}

// `run(backend, result)` fills a result of `dtype`.
template <class Run>
void compare_backends(const char* what, Dtype dtype, const Run& run) {
  std::vector<Backend> backends = cpu_backends();
  backends.push_back(emulated_cuda());
  Storage expected(kSize);
  run(backends[0], AnyOutput{expected.data(), dtype});
  for (size_t n = 1; n < backends.size(); ++n) {
    context = backends[n].name;
    Storage result(kSize);
    run(backends[n], AnyOutput{result.data(), dtype});
    for (int64_t i = 0; i < kSize; ++i) {
      const double a = AnyInput{expected.data(), dtype}.load<double>(i);
      const double b = AnyInput{result.data(), dtype}.load<double>(i);
      check(std::isnan(a) ? std::isnan(b) : bits_as<uint64_t>(a) == bits_as<uint64_t>(b), what);
    }
  }
}

void test_cast(AnyInput x, Dtype to) {
  compare_backends("cast", to, [&](const Backend& backend, AnyOutput out) {
    backend.cast.cast({x, out, kSize});
  });
}

void test_srelu(AnyInput x, SreluShape shape) {
  const Storage grad = awkward_values(x.dtype), parameters = awkward_values(Dtype::kFloat);
  SreluArgs args{shape, x, {}, nullptr, grad.data(), false, {}, nullptr};
  for (int k = 0; k < kSreluParameters; ++k) {
    args.parameters[k] = {AnyInput{parameters.data(), Dtype::kFloat} + k * shape.channels, true};
  }
  compare_backends("srelu", x.dtype, [&](const Backend& backend, AnyOutput out) {
    args.out = out.data;
    backend.srelu.forward(args);
  });
  compare_backends("srelu's input gradient", x.dtype, [&](const Backend& backend, AnyOutput out) {
    args.out = out.data;
    backend.srelu.backward(args);
  });
}

void test_rotary(AnyInput x, Dtype table_dtype, bool interleaved) {
  const Storage cos = awkward_values(table_dtype), sin = awkward_values(table_dtype);
  compare_backends("rotary", x.dtype, [&](const Backend& backend, AnyOutput out) {
    backend.rotary.rotate(
        {{1, {{{kRows, {kColumns, kColumns, kPairs, kPairs}}}}},
         kColumns,
         kPairs,
         interleaved,
         false,
         out,
         x,
         {cos.data(), table_dtype},
         {sin.data(), table_dtype}});
  });
}

}  // namespace

int main() {
  for (int round = 0; round < 10; ++round) {
    for (const Dtype dtype : kDtypes) {
      const Storage values = awkward_values(dtype);
      const AnyInput x{values.data(), dtype};
      for (const Dtype to : kDtypes) {
        test_cast(x, to);
      }
      test_srelu(x, {kRows, kColumns, 1});
      test_srelu(x, {1, kRows, kColumns});
      for (const bool interleaved : {false, true}) {
        test_rotary(x, Dtype::kDouble, interleaved);
        if (dtype != Dtype::kDouble) {
          test_rotary(x, Dtype::kFloat, interleaved);
        }
      }
    }
  }
  for (const Backend& backend : cpu_backends()) {
    std::printf("%s agrees\n", backend.name);
  }
}
