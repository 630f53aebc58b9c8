#include "ops/common.h"

#include <ATen/ops/cat.h>
#include <torch/library.h>

#include <algorithm>

#include "ops/cast.h"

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

Checker::Checker(const char* op, const char* first_name, const Tensor& first)
    : op_(op), first_name_(first_name), first_(first) {
  tensor(first_name, first);
}

void Checker::dtype(const char* name, ScalarType dtype) const {
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf && dtype != at::kDouble) {
    fail(name, " must be float16, bfloat16, float32 or float64, but got ", describe(dtype));
  }
}

void Checker::tensor(const char* name, const Tensor& tensor) const {
  if (!tensor.defined()) {
    fail(name, " must be a tensor, but got None");
  }
  if (tensor.is_nested() || tensor.layout() != at::kStrided) {
    fail(
        name, " must be a plain strided tensor, but got ",
        tensor.is_nested() ? "a nested one" : c10::str("layout ", tensor.layout()));
  }
  dtype(name, tensor.scalar_type());
  if (tensor.device() != first_.device()) {
    fail(
        name, " must be on ", first_.device(), " like ", first_name_, ", but is on ",
        tensor.device());
  }
}

void Checker::shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) const {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  const auto same = [](const c10::SymInt& a, const c10::SymInt& b) { return holds(a.sym_eq(b)); };
  if (!std::equal(sizes.begin(), sizes.end(), expected.begin(), expected.end(), same)) {
    fail(name, " must have shape ", describe(expected), ", but got ", describe(sizes));
  }
}

bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

bool broadcasts_to(c10::SymIntArrayRef from, c10::SymIntArrayRef to) {
  const auto fits = [](const c10::SymInt& a, const c10::SymInt& b) {
    return TORCH_GUARD_OR_FALSE(a.sym_eq(1)) || holds(a.sym_eq(b));
  };
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(), fits);
}

std::string describe(c10::SymIntArrayRef shape) {
  return c10::str("(", c10::Join(", ", shape), shape.size() == 1 ? ",)" : ")");
}

std::string describe(ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

// Each op adds its own schemas as a fragment.
TORCH_LIBRARY(precise, /*library*/) {}

}  // namespace precise
