#include "cpu/runtime.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <string>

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
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(body)*>(context))(begin, end);
  };
  const auto status = torch_parallel_for(0, count, grain, call, &body);
  TORCH_CHECK(
      status == AOTI_TORCH_SUCCESS, "precise: a CPU kernel failed, most likely for lack of memory");
}

}  // namespace precise::cpu
