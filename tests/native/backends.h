// Runs a test on every form of an op's kernels that this machine can run without torch's runtime.
#pragma once

#include <string>
#include <vector>

#include "arrays.h"
#include "emulator.h"

template <class Kernels>
struct Backend {
  const char* name;
  const Kernels& kernels;
  bool runs_here = true;
};

#ifdef PRECISE_CUDA_ONLY
#define CPU_BACKENDS(table)
#elif defined(__x86_64__)
#define CPU_BACKENDS(table)                                                             \
  Backend{"baseline", cpu::baseline::table},                                            \
      Backend{"avx2", cpu::avx2::table, __builtin_cpu_supports("avx2") != 0}, Backend { \
    "avx512", cpu::avx512::table, has_avx512()                                          \
  }

inline bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}
#else
#define CPU_BACKENDS(table)          \
  Backend {                          \
    "baseline", cpu::baseline::table \
  }
#endif

// `table` names an op's kernels, such as `cast_kernels`.
#define ALL_BACKENDS(table)                           \
  std::vector {                                       \
    Backend{"cuda", cuda::table}, CPU_BACKENDS(table) \
  }

template <class Kernels>
Backend(const char*, const Kernels&, bool = true) -> Backend<Kernels>;

using Bits = std::vector<uint64_t>;

// Calls `test(kernels)` on each backend, with each of `seeds` seeds. The bits that it returns have
// to be the same on all backends.
template <class Kernels>
void test_each(
    const std::vector<Backend<Kernels>>& backends, int seeds, Bits (*test)(const Kernels&)) {
  for (int seed = 0; seed < seeds; ++seed) {
    emulator::settings.order = emulator::Order{seed % 3};
    Bits first;
    for (const auto& backend : backends) {
      if (backend.runs_here) {
        context = std::string(backend.name) + ", seed " + std::to_string(seed);
        engine.seed(seed);
        const Bits bits = test(backend.kernels);
        check(&backend == &backends[0] || bits == first, "the same bits as the first backend");
        first = bits;
      }
    }
  }
}

template <class... Arrays>
Bits bits_of(const Arrays&... arrays) {
  Bits bits;
  (arrays.append_bits(bits), ...);
  return bits;
}

// From here on, only the last blocks of a large CUDA grid run. That reaches huge offsets quickly.
inline void abridge_launches() {
  emulator::settings = {emulator::Order::kForward, /*abridged=*/true};
  context = "huge offsets";
}
