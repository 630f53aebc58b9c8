"""What the references and decompositions share."""

import torch
from torch import Tensor


def arithmetic_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def laid_out_like(y: Tensor, x: Tensor) -> Tensor:
    """Gives `y` the op's memory layout, on which a later `view` may depend."""
    order = x.dim_order()
    if y.dim_order() == order:
        return y
    return y.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])
