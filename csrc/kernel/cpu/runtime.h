// What the CPU kernels need from the process: an instruction set, threads and the size of a cache.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace precise::cpu {

// Note [One source, many instruction sets]
// cpp_extension gives all files the same flags, so the build compiles every cpu_kernel.h once
// per instruction set, between cpu/isa/<name>.h and kernel/cpu/isa/end.h, which switch the target
// with a pragma. (at::vec is not used because it needs per-file flags.)
//
// The linker keeps one copy of each inline function, and must never be offered one that needs AVX
// under a name that baseline code also uses. Hence outside headers are included before the pragma,
// from kernel/cpu/isa/prelude.h; what kernels share with other code is PRECISE_INLINE, and so has
// no copy at all; and everything else lives in the namespace PRECISE_ISA.
enum class Isa { kBaseline, kAvx2, kAvx512 };

// The set that torch itself uses, which follows ATEN_CPU_CAPABILITY.
Isa active_isa();

const char* isa_name(Isa isa);

// Elements of cheap work that are worth waking a thread for; at::internal::GRAIN_SIZE.
inline constexpr int64_t kGrainSize = 32768;

int64_t thread_count();

// Splits [0, count) among torch's threads. If `body` throws, so does this.
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

// Note [Storing past the cache]
// An ordinary store first reads its line from memory. A non-temporal one does not, which saves a
// third of a forward pass's traffic, but leaves nothing in the cache for the next op. So it is for
// results that would be gone from the cache anyway. It is also slower on new pages, which the
// operating system has just cleared into the cache.
bool is_better_stored_past_cache(const void* result, int64_t bytes);

}  // namespace precise::cpu
