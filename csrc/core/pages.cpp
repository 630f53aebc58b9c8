#include "core/pages.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace precise {

void prefer_huge_pages([[maybe_unused]] const Tensor& result) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kMinBytes = 32 << 20;
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  if (result.is_cpu() && result.nbytes() >= kMinBytes) {
    const auto address = reinterpret_cast<uintptr_t>(result.mutable_data_ptr());
    const uintptr_t begin = (address + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
    const uintptr_t end = (address + result.nbytes()) / kHugePageBytes * kHugePageBytes;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a refusal does no harm
  }
#endif
}

}  // namespace precise
