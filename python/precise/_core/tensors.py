"""Small facts about tensors and their names."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is strided values in a storage: not sparse, nested, meta or a wrapper."""
    if is_lazy(tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:  # torch.func's wrappers have no storage.
        return False
    return True


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def qualify(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
