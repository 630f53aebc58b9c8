"""How remainders appear in an optimizer's state, and in its `state_dict`.

Note [Saved remainders]
A remainder is an int16 tensor of its parameter's shape. Neither NCCL nor gloo can send int16, so
gathering or broadcasting a checkpoint would fail on it. A `state_dict` therefore holds a view of
its bytes: a uint8 tensor with one more dimension, of size 2.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops import _shards

# A remainder means nothing beside a parameter of another dtype, so its key names the dtype.
REMAINDER = {torch.bfloat16: "bfloat16_remainder", torch.float16: "float16_remainder"}


def as_bytes(remainder: Tensor) -> Tensor:
    return _view(remainder, lambda tensor: tensor.unsqueeze(-1).view(torch.uint8))


def from_bytes(saved: Any) -> Any:
    """Undoes `as_bytes`, and leaves alone whatever that cannot have returned."""
    if not (isinstance(saved, Tensor) and saved.dtype == torch.uint8 and saved.shape[-1:] == (2,)):
        return saved
    return _view(saved, lambda tensor: tensor.contiguous().view(torch.int16).squeeze(-1))


def _view(tensor: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    if not _shards.is_dtensor(tensor):
        return view(tensor)
    whole = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return _shards.as_shard_of(view(_shards.local(tensor)), tensor, view(whole))
