"""What a pin does to the module that owns the tensor.

Every cast of a module, or of any ancestor, reaches a tensor through its owner's ``_apply``; every
assignment through ``register_buffer`` or ``register_parameter``; every load through
``_load_from_state_dict``. A pin overrides these. See Note [Overrides live in the instance].

This file is the only one that knows these private methods of ``torch.nn.Module``.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from .. import _rounding
from .._core import instance
from .._core.instance import Owner
from .._core.wrapping import get_wrapper, set_wrapper
from ._widening import Widening

_Conversion = Callable[[Tensor], Tensor]


def get_pins(module: Module) -> Mapping[str, torch.dtype]:
    """The pins on ``module``'s own tensors, by attribute name."""
    return instance.attached(module, "pins") or {}


def set_pins(module: Module, pins: Mapping[str, torch.dtype]) -> None:
    """Replace the pins on ``module``'s own tensors. With none, no trace is left."""
    instance.attach(module, "pins", dict(pins) or None)


def update_pins(changes: Iterable[tuple[Module, str, torch.dtype | None]]) -> None:
    """Pin each owner's attribute to a dtype, or release it with ``None``."""
    by_owner: dict[int, tuple[Module, dict[str, torch.dtype | None]]] = {}
    for owner, attribute, dtype in changes:
        if id(owner) not in by_owner:
            by_owner[id(owner)] = owner, dict(get_pins(owner))
        by_owner[id(owner)][1][attribute] = dtype
    for owner, pins in by_owner.values():
        set_pins(owner, {name: dtype for name, dtype in pins.items() if dtype is not None})


def get_widening(module: Module) -> Widening | None:
    return get_wrapper(module, "widen")


def set_widening(module: Module, widening: Widening | None) -> None:
    set_wrapper(module, "widen", widening, inner=True)
    instance.attach(module, "follows casts", True if widening else None)


def check_can_pin(caller: str, module: Module) -> None:
    instance.check_can_attach(caller, module, "pins")


def own_tensors(module: Module) -> dict[str, Tensor | None]:
    """``module``'s own parameters and buffers, with those registered as ``None``."""
    return dict([*module._parameters.items(), *module._buffers.items()])


def is_registered(module: Module, name: str) -> bool:
    return name in module._parameters or name in module._buffers


def convert(module: Module, targets: list[tuple[Tensor, torch.dtype]]) -> None:
    """Convert some unpinned tensors under ``module``, and their gradients, as a cast would."""
    dtypes = {id(tensor): dtype for tensor, dtype in targets}
    grads = [(t.grad, dtype) for t, dtype in targets if isinstance(t, Parameter)]
    dtypes.update((id(grad), dtype) for grad, dtype in grads if grad is not None)
    buffers: dict[int, Tensor] = {}

    def conversion(tensor: Tensor) -> Tensor:
        if id(tensor) not in dtypes:
            return tensor
        dtype = dtypes[id(tensor)]
        result = tensor.to(dtype) if is_lazy(tensor) else _rounding.convert(tensor, dtype)
        # A parameter is changed in place; a buffer is replaced, and has to stay tied.
        return result if isinstance(tensor, Parameter) else buffers.setdefault(id(tensor), result)

    module._apply(conversion)


def _label(module: Module, name: str) -> str:
    return f"{type(module).__name__}.{name}"


def _apply(owner: Owner, fn: _Conversion, *args: Any, **kwargs: Any) -> Module:
    module = owner.get()
    pinned: dict[int, tuple[str, Tensor]] = {}
    is_indexed = False

    def conversion(tensor: Tensor) -> Tensor:
        nonlocal is_indexed
        # Not before now: FSDP2's _apply swaps the parameters before it converts them.
        if not is_indexed:
            is_indexed = True
            tensors = own_tensors(module)
            for name in get_pins(module):
                if (held := tensors.get(name)) is not None:
                    pinned[id(held)] = name, held
        if id(tensor) not in pinned:
            return fn(tensor)
        name = pinned[id(tensor)][0]
        # torch may detach a gradient from its parameter before it converts it.
        if isinstance(tensor, Parameter) and tensor.grad is not None:
            pinned[id(tensor.grad)] = f"{name}.grad", tensor.grad
        return _convert_pinned(fn, tensor, _label(module, name))

    result = type(module)._apply(module, conversion, *args, **kwargs)
    if widening := get_widening(module):
        # An empty tensor shows what the conversion would have done to the unpinned ones.
        after = {d: fn(torch.empty(0, dtype=d, device="cpu")).dtype for d in widening.dtypes}
        set_widening(module, widening.following(lambda name, dtype: after[dtype]))
    return result


def _convert_pinned(fn: _Conversion, tensor: Tensor, label: str) -> Tensor:
    """Do to ``tensor`` all that ``fn`` does, except change its dtype."""
    try:
        # fn is opaque: its result is the only way to learn the device and layout that it wants.
        wanted = fn(tensor)
        if wanted.dtype == tensor.dtype:
            return wanted
        if is_lazy(tensor):
            return tensor.to(wanted.device)
        if tensor.is_meta and not wanted.is_meta:
            return torch.empty_like(wanted, dtype=tensor.dtype)
        return tensor.to(wanted.device, memory_format=_memory_format(tensor, wanted))
    except (TypeError, RuntimeError) as error:
        is_double = tensor.dtype in (torch.float64, torch.complex128)
        if not (is_double and re.search("float64|fp64|double", str(error), re.IGNORECASE)):
            raise
        raise TypeError(
            f"{label} is pinned to {tensor.dtype}, which the target device does not support. "
            "Before the move, narrow it with precise.pin(..., dtype=torch.float32)"
        ) from error


def _memory_format(tensor: Tensor, wanted: Tensor) -> torch.memory_format:
    # Module.to applies a memory format to tensors of these two ranks only.
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if channels_last and tensor.layout == torch.strided and wanted.stride() != tensor.stride():
        for memory_format in (channels_last, torch.contiguous_format):
            if wanted.is_contiguous(memory_format=memory_format):
                return memory_format
    return torch.preserve_format


def _check_assignment(module: Module, name: str, value: object) -> None:
    dtype = get_pins(module).get(name)
    if dtype is not None and isinstance(value, Tensor) and value.dtype != dtype:
        raise TypeError(
            f"cannot assign a {value.dtype} tensor to {_label(module, name)}, which is pinned to "
            f"{dtype}; compute it in {dtype}, or call precise.unpin first"
        )


def _register_buffer(
    owner: Owner, name: str, tensor: Tensor | None, persistent: bool = True
) -> None:
    module = owner.get()
    _check_assignment(module, name, tensor)
    if persistent:  # torch tolerates overrides that lack this argument.
        type(module).register_buffer(module, name, tensor)
    else:
        type(module).register_buffer(module, name, tensor, persistent)


def _register_parameter(owner: Owner, name: str, param: Parameter | None) -> None:
    module = owner.get()
    _check_assignment(module, name, param)
    type(module).register_parameter(module, name, param)


def _load_from_state_dict(
    owner: Owner,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    module = owner.get()
    if (widening := get_widening(module)) and local_metadata.get("assign_to_params_buffers"):

        def loaded(name: str, dtype: torch.dtype) -> torch.dtype:
            # A checkpoint of the widened model says nothing of what the dtype would have been.
            found = getattr(state_dict.get(prefix + name), "dtype", None)
            return found if found in _rounding.HALF else dtype

        set_widening(module, widening.following(loaded))
    for name, dtype in get_pins(module).items():
        value = state_dict.get(prefix + name)
        if not isinstance(value, Tensor) or is_lazy(value) or value.dtype == dtype:
            continue
        if _is_narrower(value.dtype, dtype):
            warnings.warn(
                f"{prefix + name} is pinned to {dtype} but the checkpoint holds {value.dtype}: "
                "it keeps its dtype, with only the precision of the checkpoint",
                stacklevel=2,
            )
        # For assign=True. load_state_dict passes a copy of the caller's dict for us to edit.
        state_dict[prefix + name] = _rounding.convert(value.detach(), dtype)
    type(module)._load_from_state_dict(module, state_dict, prefix, local_metadata, *args, **kwargs)


def _is_narrower(dtype: torch.dtype, other: torch.dtype) -> bool:
    if not all(d.is_floating_point or d.is_complex for d in (dtype, other)):
        return False
    return torch.finfo(dtype).eps > torch.finfo(other).eps


def _restore(
    create: Callable[..., Module], args: tuple[Any, ...], pins: Mapping[str, torch.dtype]
) -> Module:
    # Pickles of version 0.1 name this function: its path and signature must never change.
    module = create(*args)
    set_pins(module, pins)
    return module


_CASTS: dict[str, Callable[..., Any]] = {
    "_apply": _apply,
    "_load_from_state_dict": _load_from_state_dict,
}
instance.define("follows casts", _CASTS)
instance.define(
    "pins",
    {**_CASTS, "register_buffer": _register_buffer, "register_parameter": _register_parameter},
)
