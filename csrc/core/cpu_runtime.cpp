#include "kernel/cpu/runtime.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>
#include <fstream>
#include <string>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace precise::cpu {

Isa active_isa() {
  static const Isa isa = [] {
    const std::string capability = at::get_cpu_capability();
    return capability == "AVX512" ? Isa::kAvx512
           : capability == "AVX2" ? Isa::kAvx2
                                  : Isa::kBaseline;
  }();
  return isa;
}

const char* isa_name(Isa isa) {
#ifdef __aarch64__
  constexpr const char* kBaselineName = "neon";
#else
  constexpr const char* kBaselineName = "baseline";
#endif
  return isa == Isa::kAvx512 ? "avx512" : isa == Isa::kAvx2 ? "avx2" : kBaselineName;
}

int64_t thread_count() {
  return at::get_num_threads();
}

// at::parallel_for is a template that is silently serial without -fopenmp, and with that flag it
// may start a second OpenMP runtime. torch_parallel_for is the same loop, compiled into libtorch.
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  if (count <= grain) {
    body(0, count);
    return;
  }
  // An exception would come back through torch's C interface as a bare status.
  struct Context {
    decltype(body) run;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } context{body};
  const auto call = [](int64_t begin, int64_t end, void* pointer) {
    auto& shared = *static_cast<Context*>(pointer);
    try {
      shared.run(begin, end);
    } catch (...) {
      if (!shared.failed.exchange(true)) {
        shared.error = std::current_exception();
      }
    }
  };
  const auto status = torch_parallel_for(0, count, grain, call, &context);
  if (context.error) {
    std::rethrow_exception(context.error);
  }
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "precise: torch could not start its threads");
}

bool is_better_stored_past_cache(
    [[maybe_unused]] const void* result, [[maybe_unused]] int64_t bytes) {
#if defined(__linux__) && defined(__x86_64__)
  // Many threads may reach several L3 caches, which have about this much for each.
  constexpr int64_t kCacheBytesPerThread = 4 << 20;
  if (bytes < kCacheBytesPerThread * thread_count()) {
    return false;
  }
  // sysconf would give all of an AMD processor's caches together, of which a core reaches one.
  static const int64_t cache_bytes = [] {
    int64_t kibibytes = 0;
    std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kibibytes;
    return kibibytes << 10;
  }();
  const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  const uintptr_t page = (reinterpret_cast<uintptr_t>(result) + bytes / 2) & ~(page_bytes - 1);
  unsigned char is_resident = 0;
  return cache_bytes > 0 && bytes >= cache_bytes &&
         mincore(reinterpret_cast<void*>(page), 1, &is_resident) == 0 && (is_resident & 1);
#else
  return false;
#endif
}

}  // namespace precise::cpu
