// Advice to the operating system about the memory of results.
#pragma once

#include "core/tensors.h"

namespace precise {

// For a new, dense CPU tensor that is about to be written in full. glibc gives fresh pages to each
// block of 32 MiB or more, and float32 logits reach that size with half as many tokens as 16-bit
// ones. Faulting them in 4 KiB at a time can take a third of the product's time. NumPy gives Linux
// the same advice about its arrays. Does nothing for any other tensor or system.
void prefer_huge_pages(const Tensor& result);

}  // namespace precise
