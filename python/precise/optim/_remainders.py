"""Remainders: how they make float32 weights, and how they are saved.

Note [Saved remainders]
A remainder is an int16 tensor of its parameter's shape. Neither NCCL nor gloo can send int16, so
gathering or broadcasting a checkpoint would fail on it. A `state_dict` therefore holds a view of
its bytes: a uint8 tensor with one more dimension, of size 2.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops import _codes, _shards
from .._ops._pieces import pieces

# A remainder means nothing beside a parameter of another dtype, so its key names the dtype.
REMAINDER = {torch.bfloat16: "bfloat16_remainder", torch.float16: "float16_remainder"}


@torch.no_grad()
def join(param: Tensor, remainder: Tensor) -> Tensor:
    """The float32 weight, laid out and sharded like `param`."""
    shard = _shards.local(param)
    weight = torch.empty_like(shard, dtype=torch.float32)
    for whole, upper, lower in pieces([weight, shard, _shards.local(remainder)]):
        whole.copy_(_codes.join(upper, lower.to(upper.device)))
    return _shards.as_shard_of(weight, param)


@torch.no_grad()
def split_into(param: Tensor, remainder: Tensor, weight: Tensor) -> None:
    """Undoes `join`."""
    for upper, lower, whole in pieces([*map(_shards.local, (param, remainder, weight))]):
        parts = _codes.split(whole.to(upper.device, torch.float32), upper.dtype)
        upper.copy_(parts[0])
        lower.copy_(parts[1])
    torch.autograd.graph.increment_version(param)  # A DTensor does not share its shard's.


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
