// The emulator has to refuse each of these kernels, and to run the right ones right.
#include "emulator.h"

#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "check.h"
#include "kernel/cuda/sums.cuh"

static cudaError_t last_status;

cudaStream_t precise::cuda::current_stream() {
  return nullptr;
}

void precise::cuda::check(cudaError_t status) {
  last_status = status;
}

namespace {

using precise::cuda::group_sum;
using precise::cuda::shared_memory;

// The emulator's objection, if any.
std::string run(
    void (*kernel)(double*), dim3 grid, dim3 block, size_t shared, double* data = nullptr) {
  const cudaLaunchConfig_t config{grid, block, shared, nullptr};
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, data);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

void expect(const std::string& objection, const char* words, int line = __builtin_LINE()) {
  context = objection;
  check(objection.find(words) != std::string::npos, words, line);
}

void nothing(double*) {}

template <bool kBarrier>
void block_sum(double* data) {
  const double sum = group_sum(data[threadIdx.x], 32);
  shared_memory<double>()[threadIdx.x / 32] = sum;
  if (kBarrier) {
    __syncthreads();
  }
  if (threadIdx.x == 0) {
    data[64] = shared_memory<double>()[0] + shared_memory<double>()[1];
  }
}

void test_limits() {
  check(run(nothing, 1, 1024, 48 * 1024).empty(), "the limits themselves are allowed");
  expect(run(nothing, 0, 32, 0), "empty");
  expect(run(nothing, 1, 0, 0), "empty");
  expect(run(nothing, 1u << 31, 32, 0), "too many blocks");
  expect(run(nothing, dim3(1, 65536), 32, 0), "one dimension");
  expect(run(nothing, 1, 1025, 0), "too many threads");
  expect(run(nothing, 1, 32, 48 * 1024 + 1), "too much shared memory");
  const precise::cuda::Launch wraps_to_one{(int64_t{1} << 32) + 1, 32, 0};
  precise::cuda::launch(nothing, wraps_to_one, nullptr);
  check(last_status != cudaSuccess, "a wrapped grid");
  emulator::settings.abridged = true;
  precise::cuda::launch(nothing, {0x7fffffff, 32, 0}, nullptr);
  check(last_status == cudaSuccess, "the largest grid");
  emulator::settings = {};
}

void test_memory() {
  alignas(16) double data[4] = {};
  const auto load = [](double* from) { __ldg(reinterpret_cast<const uint4*>(from)); };
  const auto store = [](double* to) { __stwb(reinterpret_cast<uint4*>(to), uint4{}); };
  check(run(load, 1, 1, 0, data).empty(), "an aligned load");
  expect(run(load, 1, 1, 0, data + 1), "misaligned 16-byte");
  expect(run(store, 1, 1, 0, data + 1), "misaligned 16-byte");

  const auto update = [](double* at) { *at = __ldg(at) + 1; };
  expect(run(update, 1, 1, 0, data), "read-only cache");
  check(run([](double* at) { *at = __ldca(at) + 1; }, 1, 1, 0, data).empty(), "an update in place");

  const auto read_then_write = [](double* out) {
    out[blockIdx.x] = std::exchange(*shared_memory<double>(), 1);
  };
  check(run(read_then_write, 2, 1, 8, data).empty(), "shared memory within bounds");
  check(std::isnan(data[0]) && std::isnan(data[1]), "each block's shared memory starts poisoned");

  // Built without AddressSanitizer, which would stop the program at this write.
  expect(run([](double*) { shared_memory<double>()[1] = 0; }, 1, 1, 8), "past the end of shared");
}

void test_divergence() {
  const auto early_exit = [](double*) {
    if (threadIdx.x != 40) {
      __syncthreads();
    }
  };
  expect(run(early_exit, 1, 64, 0), "only 63 of 64 threads reached the barrier");
  const auto two_barriers = [](double*) {
    if (threadIdx.x < 32) {
      __syncthreads();
    } else {
      __syncthreads();
    }
  };
  expect(run(two_barriers, 1, 64, 0), "only 32 of 64 threads reached the barrier");
  const auto half_a_warp = [](double*) { group_sum(0, threadIdx.x < 16 ? 2 : 1); };
  expect(run(half_a_warp, 1, 32, 0), "only 16 of 32 threads reached the shuffle");
  expect(
      run([](double*) { group_sum(0, 2); }, 1, 40, 0), "only 8 of 32 threads reached the shuffle");
}

void test_orders() {
  std::set<std::vector<double>> sequences;
  int races_seen = 0;
  for (const auto order :
       {emulator::Order::kForward, emulator::Order::kReverse, emulator::Order::kShuffled}) {
    emulator::settings.order = order;
    std::vector<double> data(65);
    std::iota(data.begin(), data.end(), 0);
    check(
        run(block_sum<true>, 1, 64, 16, data.data()).empty() && data[64] == 63 * 32, "a right sum");
    check(run(block_sum<false>, 1, 64, 16, data.data()).empty(), "a race is no launch failure");
    races_seen += data[64] != 63 * 32;

    std::vector<double> turns(1 + 8);
    run([](double* t) { t[1 + blockIdx.x] = t[0]++; }, 8, 1, 0, turns.data());
    sequences.insert(turns);
  }
  check(races_seen > 0, "a missing barrier shows in some order");
  check(sequences.size() == 3, "blocks run in three different orders");
}

}  // namespace

int main() {
  test_limits();
  test_memory();
  test_divergence();
  test_orders();
}
