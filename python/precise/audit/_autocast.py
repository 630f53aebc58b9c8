"""What is in autocast's weight cache."""

from __future__ import annotations

import contextlib
from typing import NoReturn

import torch
from torch import Tensor

from .._core.autocast import device_types
from .._core.tensors import is_plain
from .._trace import Call, Interceptor


def is_on_for(tensors: list[Tensor]) -> bool:
    return any(map(torch.is_autocast_enabled, device_types(tensors)))


def is_cacheable(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and weight.requires_grad and weight.is_leaf


class _Intercepted(Exception):
    pass


def cache_state(weight: Tensor) -> str | None:
    """What is wrong with autocast's cached copy of `weight`: it is "stale", or "detached"."""
    copy = _cached_copy(weight) if is_plain(weight) else None
    if copy is None:
        return None
    fresh = weight.detach().to(copy.dtype)
    if not torch.equal(copy.detach().view(torch.int16), fresh.view(torch.int16)):  # NaN too.
        return "stale"
    return None if copy.requires_grad else "detached"


def _cached_copy(weight: Tensor) -> Tensor | None:
    """Autocast's cached copy of `weight`, if it has one.

    The cache cannot be read. So start an op that autocast narrows, and stop at the first thing to
    reach the dispatcher: a cast, which is then never cached, or the op itself with the copy.
    """
    if not (torch.is_autocast_cache_enabled() and is_cacheable(weight) and is_on_for([weight])):
        return None
    found = []

    def stop(call: Call) -> NoReturn:
        if call.name == "mm" and call.operands[0].dtype != weight.dtype:
            found.append(call.operands[0])
        raise _Intercepted

    with contextlib.suppress(_Intercepted), Interceptor(stop):
        torch.mm(weight, weight)
    return found[0] if found else None
