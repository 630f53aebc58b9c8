// What the kernels need from the process, without torch.
#include "kernel/cpu/runtime.h"

#include <algorithm>

#include "check.h"
#include "kernel/bits.h"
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
