"""A model's state with the float32 weights that its optimizer trains."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ._base import Compensating, describe, unwrap
from ._remainders import REMAINDER, split_into


def wide_state_dict(model: Module, optimizer: Optimizer) -> dict[str, Any]:
    """A copy of ``model.state_dict()`` in which every 16-bit tensor is float32.

    The parameters that ``optimizer`` trains come with all of their bits. The result loads into a
    float32 model, or back with :func:`load_wide_state_dict`. Tied weights stay tied.

    Args:
        model: The model, or the part of it to be saved.
        optimizer: A :class:`precise.optim.AdamW`, or what :func:`compensate` returned.
    """
    state = model.state_dict(keep_vars=True)
    ours = _our_optimizer("wide_state_dict", optimizer, state)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    wide = {tensor: ours.wide(tensor) for tensor in set(tensors.values())}
    state.update((name, wide[tensor]) for name, tensor in tensors.items())
    return state


def load_wide_state_dict(model: Module, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Loads float32 weights: the nearest 16 bits into the model, and the rest into the optimizer.

    Tensors that ``optimizer`` does not train have nowhere to keep the rest, and are rounded. The
    optimizer's other state stays as it is.

    Args:
        model: The model, in 16 bits.
        optimizer: A :class:`precise.optim.AdamW`, or what :func:`compensate` returned.
        state: What :func:`wide_state_dict` returned, or the ``state_dict`` of a float32 model. Of
            the names of a tied weight one is enough.

    Raises:
        ValueError: ``state`` does not fit the model. Nothing has then changed.
    """
    own = model.state_dict(keep_vars=True)
    ours = _our_optimizer("load_wide_state_dict", optimizer, own)
    sources = {own[n]: state[n] for n in own if n in state and isinstance(own[n], Tensor)}
    _check_fit(own, state, sources)

    remainders = {}
    for param in ours._params():
        if param in sources and param.dtype in REMAINDER:
            ours._check_not_cast(param)
            weight, sources[param] = sources[param], torch.empty_like(param)
            remainders[param] = torch.empty_like(param, dtype=torch.int16)
            split_into(sources[param], remainders[param], weight)
    narrow = copy.copy(own)  # with the modules' versions
    for name, value in own.items():
        narrow[name] = sources[value] if isinstance(value, Tensor) else state[name]
    model.load_state_dict(narrow)
    for param, remainder in remainders.items():
        ours._set_remainder(param, remainder)


def _our_optimizer(caller: str, optimizer: Optimizer, own: Mapping[str, Any]) -> Compensating:
    ours = unwrap(optimizer)
    if ours is None:
        raise TypeError(
            f"{caller}: {type(optimizer).__name__} keeps no float32 weights. "
            "Use precise.optim.AdamW, or precise.optim.compensate(optimizer)."
        )
    if {*map(id, own.values())}.isdisjoint(map(id, ours._params())):
        raise ValueError(f"{caller}: the optimizer trains none of this model's parameters")
    return ours


def _check_fit(own: Mapping[str, Any], state: Mapping[str, Any], sources: dict[Any, Any]) -> None:
    problems = [f"{name!r} is not in the model" for name in state if name not in own]
    for name, tensor in own.items():
        is_tensor = isinstance(tensor, Tensor)
        if name not in state:
            problems += [] if is_tensor and tensor in sources else [f"{name!r} is missing"]
        elif is_tensor and describe(state[name]) != describe(tensor):
            problems.append(f"{name!r} must be {describe(tensor)}, but is {describe(state[name])}")
    if problems:
        listed = "; ".join(problems[:5]) + (
            f"; and {len(problems) - 5} more" if problems[5:] else ""
        )
        raise ValueError(f"load_wide_state_dict: the state does not fit the model: {listed}")
