"""How much of an optimizer's next step rounding would lose."""

from __future__ import annotations

import collections
import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import autocast
from .._core.nested import map_tensors
from .._trace import Held, is_narrow, numeric
from ..optim._base import unwrap
from ._updates import lost_share


def check(model: nn.Module, optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"audit: optimizer must be a torch.optim.Optimizer or None, got "
            f"{type(optimizer).__name__}"
        )
    closure = inspect.signature(_innermost(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TypeError(
            f"audit: optimizer must step without a closure, which {type(optimizer).__name__} cannot"
        )
    if _groups(optimizer).keys().isdisjoint(map(id, model.parameters())):
        raise ValueError("audit: optimizer holds none of the model's parameters")


def lost_shares(optimizer: Optimizer, gradients: Mapping[Held, Tensor]) -> dict[str, float]:
    """For each parameter that `optimizer` holds, the `lost_share` of its next update."""
    keeps_wide_weights = unwrap(optimizer) is not None
    optimizer, groups = _innermost(optimizer), _groups(optimizer)
    shares = {}
    for held, gradient in gradients.items():
        weight = held.tensor
        if id(weight) not in groups or not numeric([weight]):
            continue
        if weight.dtype not in _WIDER or (keeps_wide_weights and is_narrow(weight.dtype)):
            shares[held.name] = 0.0
        elif not keeps_wide_weights:
            real, exact = (
                _stepped(optimizer, groups[id(weight)], weight, gradient, dtype)
                for dtype in (weight.dtype, _WIDER[weight.dtype])
            )
            shares[held.name] = lost_share(weight.detach(), real, exact)
    return shares


def advice(optimizer: Optimizer) -> str:
    if type(_innermost(optimizer)) is torch.optim.AdamW:
        return "Use `precise.optim.AdamW` in place of `torch.optim.AdamW`."
    return "Use `optimizer = precise.optim.compensate(optimizer)`."


_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
}


def _groups(optimizer: Optimizer) -> dict[int, dict[str, Any]]:
    return {id(weight): group for group in optimizer.param_groups for weight in group["params"]}


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Wrappers, such as accelerate's, pass `step` on to an optimizer that a copy would share."""
    inner = next((v for v in vars(optimizer).values() if isinstance(v, Optimizer)), None)
    return optimizer if inner is None else _innermost(inner)


def _stepped(
    optimizer: Optimizer,
    group: dict[str, Any],
    weight: Tensor,
    gradient: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """A copy of `weight` in `dtype`, after one step by a copy of `optimizer` that holds only it."""
    twin = nn.Parameter(weight.detach().to(dtype, copy=True))
    twin.grad = gradient.to(dtype, copy=True)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    # Not `copy.copy`, which drops a subclass's attributes. A scheduler has put a `step` here that
    # is bound to the original.
    clone = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":
            vars(clone)[name] = type(value)() if name.endswith("_hooks") else copy.copy(value)
    options = {
        name: value for name, value in group.items() if name not in ("params", "param_names")
    }
    clone.param_groups = [{**copy.deepcopy(options), "params": [twin]}]
    clone.state = collections.defaultdict(dict)
    for name, value in copy.deepcopy(optimizer.state.get(weight, {})).items():
        clone.state[twin][name] = value if name == "step" else map_tensors(convert, value)
    with autocast.off([twin]):
        clone.step()
    return twin.detach()
