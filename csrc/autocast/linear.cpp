#include "autocast/common.h"

namespace precise {

TORCH_LIBRARY_FRAGMENT(precise, m) {
  register_without_autocast(m, "linear");
  register_without_autocast(m, "linear_backward");
}

}  // namespace precise
