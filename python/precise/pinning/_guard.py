"""What a pin does to the module that owns the tensor.

Note [Pins live in the instance]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Every cast of a module, or of any ancestor, reaches a tensor through its owner's ``_apply``; every
assignment through ``register_buffer`` or ``register_parameter``; every load through
``_load_from_state_dict``. torch looks these up on the instance, so an entry in the owner's
``__dict__`` intercepts them with no change to the class, the tensors or torch. Each entry hands
over to ``type(module)`` as it is at call time, since FSDP2 and parametrizations swap the class.

An entry is not a descriptor, so it has to remember its module, and a copy of ``__dict__`` would go
on serving the original. Hence copies, pickles and DataParallel replicas get entries of their own.

This file is the only one that knows these private methods of ``torch.nn.Module``.
"""

from __future__ import annotations

import functools
import re
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

_PINS = "_precise_pins"

_Conversion = Callable[[Tensor], Tensor]


def get_pins(module: Module) -> Mapping[str, torch.dtype]:
    """The pins on ``module``'s own tensors, by attribute name."""
    return module.__dict__.get(_PINS, {})


def set_pins(module: Module, pins: Mapping[str, torch.dtype]) -> None:
    """Replace the pins on ``module``'s own tensors. With none, no trace is left."""
    if pins:
        owner = _Owner(module)
        module.__dict__[_PINS] = dict(pins)
        for name, override in _OVERRIDES.items():
            module.__dict__[name] = functools.partial(override, owner)
    elif _PINS in module.__dict__:
        for name in (_PINS, *_OVERRIDES):
            module.__dict__.pop(name, None)


def check_can_pin(module: Module) -> None:
    """Refuse to overwrite what another library has put on the instance."""
    taken = [] if get_pins(module) else [name for name in _OVERRIDES if name in module.__dict__]
    if taken:
        raise TypeError(
            f"pin: something has already replaced {', '.join(taken)} on this instance of "
            f"{type(module).__name__}; override it in the class instead"
        )


def own_tensors(module: Module) -> dict[str, Tensor | None]:
    """``module``'s own parameters and buffers, with those registered as ``None``."""
    return dict([*module._parameters.items(), *module._buffers.items()])


def convert(module: Module, targets: list[tuple[Tensor, torch.dtype]]) -> None:
    """Convert some unpinned tensors under ``module``, and their gradients, as a cast would."""
    dtypes = {id(tensor): dtype for tensor, dtype in targets}
    grads = [(t.grad, dtype) for t, dtype in targets if isinstance(t, Parameter)]
    dtypes.update((id(grad), dtype) for grad, dtype in grads if grad is not None)
    buffers: dict[int, Tensor] = {}

    def conversion(tensor: Tensor) -> Tensor:
        if id(tensor) not in dtypes:
            return tensor
        result = tensor.to(dtypes[id(tensor)])
        # A parameter is changed in place; a buffer is replaced, and has to stay tied.
        return result if isinstance(tensor, Parameter) else buffers.setdefault(id(tensor), result)

    module._apply(conversion)


class _Owner:
    """A weak reference that follows its module into a deep copy or a pickle.

    A strong one would close a cycle, and ``del model`` would no longer free device memory.
    """

    def __init__(self, module: Module) -> None:
        self._ref = weakref.ref(module)

    def get(self) -> Module:
        module = self._ref()
        if module is None:
            raise RuntimeError(
                "this module took its __dict__ from a pinned module that no longer exists; "
                "call precise.pin on it again"
            )
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owner, (self.get(),)


def _label(module: Module, name: str) -> str:
    return f"{type(module).__name__}.{name}"


def _apply(owner: _Owner, fn: _Conversion, *args: Any, **kwargs: Any) -> Module:
    module = owner.get()
    # torch may detach a gradient from its parameter before it converts it, so each one is noted
    # when its parameter comes by.
    grads: list[tuple[str, Tensor | None]] = []

    def conversion(tensor: Tensor) -> Tensor:
        # Looked up now: FSDP2's _apply swaps the parameters before it converts them.
        tensors = own_tensors(module)
        candidates = [(name, tensors.get(name)) for name in get_pins(module)] + grads
        for name, candidate in candidates:
            if candidate is tensor:
                if isinstance(tensor, Parameter):
                    grads.append((f"{name}.grad", tensor.grad))
                return _convert_pinned(fn, tensor, _label(module, name))
        return fn(tensor)

    return type(module)._apply(module, conversion, *args, **kwargs)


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
    owner: _Owner, name: str, tensor: Tensor | None, persistent: bool = True
) -> None:
    module = owner.get()
    _check_assignment(module, name, tensor)
    if persistent:  # torch tolerates overrides that lack this argument.
        type(module).register_buffer(module, name, tensor)
    else:
        type(module).register_buffer(module, name, tensor, persistent)


def _register_parameter(owner: _Owner, name: str, param: Parameter | None) -> None:
    module = owner.get()
    _check_assignment(module, name, param)
    type(module).register_parameter(module, name, param)


def _load_from_state_dict(
    owner: _Owner, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
) -> None:
    module = owner.get()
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
        state_dict[prefix + name] = value.detach().to(dtype)
    type(module)._load_from_state_dict(module, state_dict, prefix, *args, **kwargs)


def _is_narrower(dtype: torch.dtype, other: torch.dtype) -> bool:
    if not all(d.is_floating_point or d.is_complex for d in (dtype, other)):
        return False
    return torch.finfo(dtype).eps > torch.finfo(other).eps


def _replicate_for_data_parallel(owner: _Owner) -> Module:
    module = owner.get()
    replica = type(module)._replicate_for_data_parallel(module)
    set_pins(replica, get_pins(module))
    return replica


def _reduce_ex(owner: _Owner, protocol: int) -> tuple[Any, ...]:
    """Serves copy.copy, copy.deepcopy and pickle: the class's own recipe, then the pins."""
    module = owner.get()

    def without_pins(item: object) -> object:
        if not (isinstance(item, dict) and _PINS in item):
            return item
        return {key: value for key, value in item.items() if key not in (_PINS, *_OVERRIDES)}

    recipe: Any = type(module).__reduce_ex__(module, protocol)
    create, args, *rest = recipe
    # Most classes put __dict__ in the state; fx.GraphModule puts it in the arguments.
    args = tuple(map(without_pins, args))
    return _restore, (create, args, get_pins(module)), *map(without_pins, rest)


def _restore(
    create: Callable[..., Module], args: tuple[Any, ...], pins: Mapping[str, torch.dtype]
) -> Module:
    # Stored pickles name this function: its path and signature must never change.
    module = create(*args)
    set_pins(module, pins)
    return module


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "_apply": _apply,
    "register_buffer": _register_buffer,
    "register_parameter": _register_parameter,
    "_load_from_state_dict": _load_from_state_dict,
    "_replicate_for_data_parallel": _replicate_for_data_parallel,
    "__reduce_ex__": _reduce_ex,
}
