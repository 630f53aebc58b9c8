#include "core/tensors.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "ops/cast/schema.h"

namespace precise {

ScalarType arithmetic_dtype(std::initializer_list<ScalarType> dtypes) {
  return std::count(dtypes.begin(), dtypes.end(), at::kDouble) ? at::kDouble : at::kFloat;
}

c10::SymInt broadcast_size(c10::SymIntArrayRef sizes, int64_t dim, int64_t rank) {
  const int64_t own_dim = dim - rank + static_cast<int64_t>(sizes.size());
  return own_dim < 0 ? c10::SymInt(1) : sizes[own_dim];
}

Tensor ordered_sum_to(Tensor tensor, c10::SymIntArrayRef shape) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (broadcast_size(shape, dim, tensor.dim()) != 1) {
      continue;
    }
    // A symbolic size means a trace, which should not be tied to one size.
    int64_t size = tensor.sym_size(dim).maybe_as_int().value_or(0);
    if (size == 0) {
      tensor = tensor.sum(dim, /*keepdim=*/true);
    }
    for (; size > 1; size -= size / 2) {
      const int64_t half = size / 2;
      const Tensor sums = tensor.narrow(dim, 0, half) + tensor.narrow(dim, half, half);
      tensor = size % 2 ? at::cat({sums, tensor.narrow(dim, size - 1, 1)}, dim) : sums;
    }
  }
  return tensor.reshape_symint(shape);
}

Tensor sum_like(const Tensor& like, const Tensor& terms) {
  if (!like.defined() || !terms.defined()) {
    return {};
  }
  return cast_if_needed(ordered_sum_to(terms, like.sym_sizes()), like.scalar_type());
}

void sum_into(const Tensor& out, const Tensor& terms) {
  if (out.defined()) {
    out.copy_(sum_like(out, terms));
  }
}

Tensor add_defined(const Tensor& a, const Tensor& b) {
  return !a.defined() ? b : !b.defined() ? a : a + b;
}

}  // namespace precise
