#include "core/layout.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>

namespace precise {
namespace {

// Checker has already refused all other dtypes.
Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return Dtype::kHalf;
    case at::kBFloat16:
      return Dtype::kBFloat16;
    case at::kFloat:
      return Dtype::kFloat;
    default:
      return Dtype::kDouble;
  }
}

}  // namespace

AnyInput input_of(const Tensor& tensor) {
  return tensor.defined() ? AnyInput{tensor.const_data_ptr(), dtype_of(tensor)} : AnyInput{};
}

AnyOutput output_of(const Tensor& tensor) {
  return tensor.defined() ? AnyOutput{tensor.mutable_data_ptr(), dtype_of(tensor)} : AnyOutput{};
}

Tensor unexpanded(const Tensor& tensor) {
  Tensor view = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) {
      view = view.narrow(dim, 0, 1);
    }
  }
  return view;
}

Tensor laid_out_like(const Tensor& tensor, const Tensor& model) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != model.stride(dim)) {
      return at::empty_strided(model.sizes(), model.strides(), tensor.options()).copy_(tensor);
    }
  }
  return tensor;
}

Tensor with_dense_rows(const Tensor& tensor, ScalarType dtype) {
  if (tensor.scalar_type() == dtype && (tensor.stride(-1) == 1 || tensor.size(-1) <= 1)) {
    return tensor;
  }
  const Tensor distinct = unexpanded(tensor);
  at::DimVector sizes(distinct.sizes());
  sizes.back() = tensor.size(-1);
  return at::empty(sizes, tensor.options().dtype(dtype)).copy_(distinct).expand(tensor.sizes());
}

at::DimVector memory_order(const Tensor& tensor, int64_t count) {
  at::DimVector dims;
  for (int64_t dim = 0; dim < count; ++dim) {
    if (tensor.size(dim) > 1) {
      dims.push_back(dim);
    }
  }
  std::sort(dims.begin(), dims.end(), [&](int64_t a, int64_t b) {
    return tensor.stride(a) > tensor.stride(b);
  });
  return dims;
}

bool has_too_many_dimensions(const Tensor& x) {
  return x.dim() > kMaxRowRank && memory_order(x, x.dim() - 1).size() > kMaxRowRank;
}

}  // namespace precise
