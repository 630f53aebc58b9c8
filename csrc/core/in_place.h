#pragma once

#include "core/tensors.h"

namespace precise {

// For an op that writes to its arguments, as its schema says, and has no derivative. It bumps their
// versions, and is refused where autograd would have to record it.
void register_in_place(torch::Library& library, const char* name);

}  // namespace precise
