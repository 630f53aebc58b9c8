"""The caller's autocast state, and what is in autocast's weight cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor

from .._trace import Call, Interceptor
from ..amp._region import device_types

_KINDS = ("cpu", "cuda", "xpu", "mps", "hpu", "xla", "mtia", "maia", "ipu", "privateuseone")


def enabled() -> dict[str, torch.dtype]:
    """The device types that autocast is on for, with their dtypes."""
    return {
        kind: torch.get_autocast_dtype(kind)
        for kind in _KINDS
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    }


def is_on_for(tensors: list[Tensor]) -> bool:
    return any(map(torch.is_autocast_enabled, device_types(tensors)))


def in_region() -> bool:
    """Whether a `torch.autocast` block is open, even one that has turned itself off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


@contextlib.contextmanager
def cache_bypassed() -> Iterator[None]:
    """Make every cast happen, where it can be seen, and leave the caller's cache as it is."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.autocast_increment_nesting()  # Or the end of a region in the model would clear it.
    try:
        yield
    finally:
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(before)


def is_cacheable(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and weight.requires_grad and weight.is_leaf


class _Intercepted(Exception):
    pass


def cached_copy(weight: Tensor) -> Tensor | None:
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
