#include "emulator.h"

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace {

// The limits of every card since compute capability 3.0.
constexpr unsigned kMaxBlocks = 0x7fffffff;
constexpr unsigned kMaxBlockThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 * 1024;
constexpr int kWarpSize = 32;

constexpr size_t kGuardBytes = 4096;
constexpr unsigned char kPoison = 0xff;  // makes a NaN of every floating-point type

}  // namespace

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace precise::cuda {
uint4 dynamic_shared_memory[(kMaxSharedBytes + kGuardBytes) / sizeof(uint4)];
}

namespace emulator {

Settings settings;
std::vector<std::pair<void*, bool>> launches;

namespace {

enum class State { kRunnable, kAtShuffle, kAtBarrier, kDone };

// Where to resume. swapcontext would make a system call at each switch, and take most of the time.
using Context = void* [5];

[[gnu::noinline, gnu::no_sanitize_address]] void jump_to(Context to) {
  __builtin_longjmp(to, 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void switch_context(Context from, Context to) {
  void (*volatile jump)(Context) = jump_to;  // hides from the compiler that it never returns
  if (__builtin_setjmp(from) == 0) {
    jump(to);
  }
}

struct Fiber {
  static constexpr size_t kStackBytes = 128 * 1024;

  Context context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  State state;
  int line;  // where it waits
  double sent, received;
  int distance;
};

std::vector<std::unique_ptr<Fiber>> fibers;  // reused from block to block
Context scheduler;
const std::function<void()>* thread_body;
std::string failure;
bool made_wide_access;
// What this launch has loaded through the read-only cache.
struct CachedWord {
  const void* address;
  size_t bytes;
  uint4 value;
};
std::vector<CachedWord> cached_words;
std::mt19937 random_engine;

void fail(const std::string& what) {
  if (failure.empty()) {
    failure = what + " (block " + std::to_string(blockIdx.x) + ")";
  }
}

Fiber& current() {
  return *fibers[threadIdx.x];
}

void suspend(State state, int line) {
  current().state = state;
  current().line = line;
  switch_context(current().context, scheduler);
}

void fiber_main() {
  while (true) {
    suspend(State::kDone, 0);
    (*thread_body)();
  }
}

// Starts a fiber on its own stack, and returns once it waits for its first thread.
[[gnu::noinline, gnu::no_sanitize_address]] void add_fiber() {
  threadIdx = dim3(fibers.size(), 0, 0);
  Fiber& fiber = *fibers.emplace_back(std::make_unique<Fiber>());
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack.get();
  start.uc_stack.ss_size =
      Fiber::kStackBytes - threadIdx.x % 64 * 320;  // spreads them over the cache
  makecontext(&start, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) {
    setcontext(&start);
  }
}

std::vector<unsigned> in_order(unsigned begin, unsigned end) {
  std::vector<unsigned> indices(end - begin);
  std::iota(indices.begin(), indices.end(), begin);
  if (settings.order == Order::kReverse) {
    std::reverse(indices.begin(), indices.end());
  } else if (settings.order == Order::kShuffled) {
    std::shuffle(indices.begin(), indices.end(), random_engine);
  }
  return indices;
}

// Whether any thread of [begin, end) is in `state`. It is a failure unless all `expected` are, and
// at the same place.
bool meet(unsigned begin, unsigned end, unsigned expected, State state, const char* what) {
  const auto first = fibers.begin() + begin, last = fibers.begin() + end;
  const auto found = std::find_if(first, last, [&](const auto& f) { return f->state == state; });
  if (found == last) {
    return false;
  }
  const int line = (*found)->line;
  const unsigned met = std::count_if(
      first, last, [&](const auto& f) { return f->state == state && f->line == line; });
  if (met != expected) {
    fail(
        "only " + std::to_string(met) + " of " + std::to_string(expected) +
        " threads reached the " + what + " on line " + std::to_string(line));
  }
  return failure.empty();
}

void run_warp(unsigned begin, unsigned end) {
  while (true) {
    for (const unsigned thread : in_order(begin, end)) {
      threadIdx = dim3(thread, 0, 0);
      current().state = State::kRunnable;
      switch_context(scheduler, current().context);
    }
    if (!meet(begin, end, kWarpSize, State::kAtShuffle, "shuffle")) {
      return;
    }
    for (unsigned thread = begin; thread < end; ++thread) {
      fibers[thread]->received = fibers[thread ^ fibers[thread]->distance]->sent;
    }
  }
}

void run_block(size_t shared_bytes) {
  auto* shared = reinterpret_cast<unsigned char*>(precise::cuda::dynamic_shared_memory);
  unsigned char* guard = shared + shared_bytes;
  std::fill(shared, guard + kGuardBytes, kPoison);
  ASAN_POISON_MEMORY_REGION(guard, kMaxSharedBytes + kGuardBytes - shared_bytes);
  do {
    for (const unsigned warp : in_order(0, (blockDim.x + kWarpSize - 1) / kWarpSize)) {
      run_warp(warp * kWarpSize, std::min((warp + 1) * kWarpSize, blockDim.x));
    }
  } while (failure.empty() && meet(0, blockDim.x, blockDim.x, State::kAtBarrier, "barrier"));
  ASAN_UNPOISON_MEMORY_REGION(shared, kMaxSharedBytes + kGuardBytes);
  if (std::count(guard, guard + kGuardBytes, kPoison) != kGuardBytes) {
    fail("a write past the end of shared memory");
  }
}

const char* why_invalid(const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  return grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1
             ? "only one dimension is emulated"
         : grid.x == 0 || block.x == 0               ? "an empty grid or block"
         : grid.x > kMaxBlocks                       ? "too many blocks"
         : block.x > kMaxBlockThreads                ? "too many threads"
         : config.dynamicSmemBytes > kMaxSharedBytes ? "too much shared memory"
                                                     : "";
}

}  // namespace

void copy_word(void* to, const void* from, size_t bytes, const void* global) {
  if (reinterpret_cast<uintptr_t>(global) % bytes != 0) {
    fail("a misaligned " + std::to_string(bytes) + "-byte access");
  }
  made_wide_access = true;
  std::memcpy(to, from, bytes);
}

void load_read_only(void* to, const void* from, size_t bytes) {
  copy_word(to, from, bytes, from);
  cached_words.push_back({from, bytes, {}});
  std::memcpy(&cached_words.back().value, from, bytes);
}

cudaError_t launch(
    const cudaLaunchConfig_t& config, void* kernel, const std::function<void()>& thread) {
  failure = why_invalid(config);
  if (!failure.empty()) {
    return cudaErrorInvalidConfiguration;
  }
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  thread_body = &thread;
  made_wide_access = false;
  cached_words.clear();
  random_engine.seed(gridDim.x);
  while (fibers.size() < blockDim.x) {
    add_fiber();
  }
  const unsigned first_block = gridDim.x > 1024 ? (settings.abridged ? gridDim.x - 8 : 0)
                                                : (settings.skips_small_grids ? gridDim.x : 0);
  for (const unsigned block : in_order(first_block, gridDim.x)) {
    blockIdx = dim3(block, 0, 0);
    run_block(config.dynamicSmemBytes);
    if (!failure.empty()) {
      fibers.clear();  // some are in the middle of the kernel
      return cudaErrorLaunchFailure;
    }
  }
  for (const CachedWord& word : cached_words) {
    if (std::memcmp(word.address, &word.value, word.bytes) != 0) {
      failure = "a store to memory that was loaded through the read-only cache";
      return cudaErrorLaunchFailure;
    }
  }
  launches.emplace_back(kernel, made_wide_access);
  return cudaSuccess;
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t /*status*/) {
  return emulator::failure.empty() ? "the launcher refused its arguments"
                                   : emulator::failure.c_str();
}

void __syncthreads(int line) {
  emulator::suspend(emulator::State::kAtBarrier, line);
}

double __shfl_xor_sync(unsigned mask, double value, int distance, int line) {
  if (mask != 0xffffffff || distance < 0 || distance >= kWarpSize) {
    emulator::fail("only shuffles within a whole warp are emulated");
  }
  emulator::current().sent = value;
  emulator::current().distance = distance;
  emulator::suspend(emulator::State::kAtShuffle, line);
  return emulator::current().received;
}
