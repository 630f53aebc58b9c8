#include "backends.h"

#include "check.h"
#include "kernel/cuda/runtime.h"

using namespace precise;

// Three threads, one after another.
int64_t cpu::thread_count() {
  return 3;
}

void cpu::parallel_for(int64_t count, int64_t, c10::function_ref<void(int64_t, int64_t)> body) {
  const int64_t step = ceil_div(count, thread_count());
  for (int64_t begin = 0; begin < count; begin += step) {
    body(begin, std::min(begin + step, count));
  }
}

// Every other time, whatever the size.
bool cpu::is_better_stored_past_cache(const void*, int64_t) {
  static int calls = 0;
  return ++calls % 2;
}

cudaStream_t cuda::current_stream() {
  return nullptr;
}

void cuda::check(cudaError_t status) {
  ::check(status == cudaSuccess, cudaGetErrorString(status));
}

Backend emulated_cuda() {
  return {"cuda", cuda::cast_kernels, cuda::srelu_kernels, cuda::rotary_kernels};
}

std::vector<Backend> cpu_backends() {
  using namespace cpu;
  std::vector<Backend> found{
      {"baseline", baseline::cast_kernels, baseline::srelu_kernels, baseline::rotary_kernels}};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    found.push_back({"avx2", avx2::cast_kernels, avx2::srelu_kernels, avx2::rotary_kernels});
  }
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back(
        {"avx512", avx512::cast_kernels, avx512::srelu_kernels, avx512::rotary_kernels});
  }
#endif
  return found;
}
