// The CUDA kernels at offsets past 2^32. The arrays are address space only, and just the last
// blocks of each grid run, so only a few pages are ever touched.
#include <sys/mman.h>

#include <algorithm>
#include <numeric>

#include "backends.h"
#include "check.h"
#include "emulator.h"

namespace {

using namespace precise;

constexpr int64_t kTail = 1024;
constexpr Dtype kDtype = Dtype::kBFloat16;

// Zeros, then `kTail` elements of `tail`.
class HugeArray {
 public:
  HugeArray(int64_t size, float tail) : size_(size) {
    void* pages = mmap(
        nullptr, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
        0);
    check(pages != MAP_FAILED, "mmap");
    data = static_cast<BFloat16*>(pages);
    std::fill_n(data + size - kTail, kTail, BFloat16(tail));
  }

  ~HugeArray() {
    munmap(data, 2 * size_);
  }

  bool ends_in(float value, int64_t count = kTail) const {
    return std::all_of(data + size_ - count, data + size_, [&](float v) { return v == value; });
  }

  BFloat16* data;

 private:
  int64_t size_;
};

void test_srelu(const Backend& cuda, SreluShape shape) {
  const HugeArray x(shape.size(), 2), out(shape.size(), -1);
  const float values[] = {-1, 1, 0.25, 0.5};
  std::vector<double> grad_alpha_r(shape.channels);
  SreluArgs args{shape, {x.data, kDtype}, {}, out.data, x.data, false, {}, nullptr};
  for (int k = 0; k < kSreluParameters; ++k) {
    args.parameters[k] = {{values + k, Dtype::kFloat}, false};
  }
  cuda.srelu.forward(args);
  check(out.ends_in(1.5), "srelu");

  std::vector<double> scratch(cuda.srelu.scratch_size(args));  // zeros for the blocks left out
  args.scratch = scratch.data();
  args.parameter_grads[kAlphaR] = {grad_alpha_r.data(), Dtype::kDouble};
  cuda.srelu.backward(args);
  check(out.ends_in(1), "srelu's input gradient");
  check(
      std::accumulate(grad_alpha_r.begin(), grad_alpha_r.end(), 0.0) == 2 * kTail,
      "srelu's parameter gradient");
}

void test_rotary(const Backend& cuda, int64_t pairs) {
  const int64_t features = 2 * pairs, heads = 4, step = heads * features;
  const int64_t positions = (int64_t{1} << 32) / step + kTail;
  const HugeArray x(positions * step, 2), out(positions * step, -1);
  const std::vector<double> cos(pairs, 0.5), sin(pairs, 0.25);
  cuda.rotary.rotate(
      {{2, {{{heads, {features, features, 0, 0}}, {positions, {step, step, 0, 0}}}}},
       features,
       pairs,
       false,
       false,
       {out.data, kDtype},
       {x.data, kDtype},
       {cos.data(), Dtype::kDouble},
       {sin.data(), Dtype::kDouble}});
  check(out.ends_in(1.5, pairs), "rotary");

  // The first and the last position, summed.
  std::vector<double> grad_cos(pairs), grad_sin(pairs);
  const int64_t last = (positions - 1) * step;
  cuda.rotary.table_grads(
      {{1, {{{1, {0, 0}}}}},
       {1, {{{2, {last, last}}}}},
       pairs,
       false,
       {x.data, kDtype},
       {x.data, kDtype},
       2,
       grad_cos.data(),
       grad_sin.data()});
  check(grad_cos.back() == 8, "rotary's table gradients");
}

}  // namespace

int main() {
  emulator::settings.abridged = true;
  const Backend cuda = emulated_cuda();
  constexpr int64_t kSize = (int64_t{1} << 32) + 4096;
  for (const SreluShape& shape :
       {SreluShape{1, 1, kSize},
        {kSize / 4096, 4, 1024},
        {1, 2, kSize},
        {kSize / 64, 64, 1},
        {kSize / 147 + 9, 3, 49}}) {
    context = "channels " + std::to_string(shape.channels);
    test_srelu(cuda, shape);
  }
  test_rotary(cuda, 32);  // in packs
  test_rotary(cuda, 3);   // the general kernel

  const HugeArray x(kSize, 2), out(kSize, -1);
  cuda.cast.cast({{x.data, kDtype}, {out.data, kDtype}, kSize});
  check(out.ends_in(2), "cast");
}
