// Defining an op, and finding it again.
#pragma once

#include "core/tensors.h"

namespace precise {

// Python defines the schemas itself while the build waits for an op's first call, so this leaves
// an existing one alone.
void define_op(torch::Library& library, const char* schema);

template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace precise
