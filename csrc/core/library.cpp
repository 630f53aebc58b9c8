#include "core/library.h"

namespace precise {

void define_op(torch::Library& library, const char* schema) {
  c10::FunctionSchema parsed = torch::schema(schema);
  if (!c10::Dispatcher::singleton().findSchema({"precise::" + parsed.name(), ""})) {
    library.def(std::move(parsed), {at::Tag::pt2_compliant_tag});
  }
}

// Each op adds its own schemas as a fragment.
TORCH_LIBRARY(precise, /*library*/) {}

}  // namespace precise
