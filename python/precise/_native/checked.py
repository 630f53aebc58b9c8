"""An op's formula, behind the checks that the binary makes."""

from typing import Any

import torch
from torch import Tensor

from .._ops import Op


def checked_formula(op: Op, *args: Any, **kwargs: Any) -> Any:
    for name, value in op.named(args, kwargs).items():
        for tensor in value if isinstance(value, list) else [value]:
            if _owns_memory(tensor) and not _fits_its_storage(tensor):
                raise RuntimeError(
                    f"precise::{op.name}: the storage of {name}, of shape {tuple(tensor.shape)}, "
                    "has been freed or shrunk, as FSDP does with parameters between uses"
                )
    op.check(*args, **kwargs)
    return op.decomposition(*args, **kwargs)


def _owns_memory(value: Any) -> bool:
    """Subclasses, such as fake tensors, and the wrappers of `torch.func` answer for their own."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and (value.is_cpu or value.is_cuda)
        and not (value.is_nested or value._is_zerotensor())
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
        and torch._C._has_storage(value)
    )


def _fits_its_storage(tensor: Tensor) -> bool:
    """ATen's kernels would read past a storage that has been shrunk."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return tensor.numel() == 0 or needed <= tensor.untyped_storage().nbytes()
