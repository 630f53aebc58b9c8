"""The user's function and arguments, as a function of one flat list of tensors."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.nested import leaves_in, map_tensors, named_tensors
from .._core.tensors import is_plain

# A copy keeps its storage offset modulo this many elements, and so its alignment.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Call:
    """A function of a list of tensors, with the tensors and their names."""

    function: Callable[[Sequence[Tensor]], Any]
    names: list[str]
    tensors: list[Tensor]
    # How many of the tensors are arguments. The others belong to a module.
    arguments: int

    @classmethod
    def bind(cls, fn: Callable[..., Any], args: tuple[Any, ...]) -> "Call":
        """Gather the tensors nested in `args`, then a module's parameters and buffers."""
        named = named_tensors(args, "inputs")
        count = len(named)
        state: dict[str, Tensor] = {}
        if isinstance(fn, torch.nn.Module):
            state = {**dict(fn.named_parameters()), **dict(fn.named_buffers())}
        only_tensors = all(isinstance(arg, Tensor) for arg in args)

        def function(tensors: Sequence[Tensor]) -> Any:
            if only_tensors:  # This runs for every sample.
                rebuilt = tuple(tensors[:count])
            else:
                given = iter(tensors)
                rebuilt = map_tensors(lambda _: next(given), args, copy_all=True)
            if isinstance(fn, torch.nn.Module) and state:
                values = dict(zip(state, tensors[count:], strict=True))
                return _call_with(fn, values, rebuilt)
            return fn(*rebuilt)

        named += state.items()
        return cls(function, [name for name, _ in named], [tensor for _, tensor in named], count)


def _call_with(module: torch.nn.Module, state: dict[str, Tensor], args: tuple[Any, ...]) -> Any:
    if isinstance(module, torch.jit.ScriptModule | torch.nn.DataParallel):
        # functional_call refuses these two, but not a module that holds them.
        state = {f"module.{name}": tensor for name, tensor in state.items()}
        module = _Holder(module)
    return torch.func.functional_call(module, state, args)


class _Holder(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any) -> Any:
        return self.module(*args)


def modules_behind(fn: object) -> list[torch.nn.Module]:
    """The modules that `fn` is, is a method of, or names as a variable."""
    held = [fn]
    if isinstance(fn, functools.partial):
        held = [*modules_behind(fn.func), *fn.args, *fn.keywords.values()]
    elif inspect.ismethod(fn):
        held = [fn.__self__]
    elif inspect.isfunction(fn):
        held = [fn.__globals__.get(name) for name in fn.__code__.co_names]
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held.append(cell.cell_contents)
    return [item for item in held if isinstance(item, torch.nn.Module)]


def outputs_in(result: Any) -> dict[int, Tensor]:
    """The tensors in a result, dense and real, by their position among all that it holds."""
    leaves = [result] if isinstance(result, Tensor) else leaves_in(result)
    outputs = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            outputs[position] = dense_and_real(leaf)
    return outputs


def dense_and_real(tensor: Tensor) -> Tensor:
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense


def copier(like: Tensor) -> Callable[[Tensor], Tensor]:
    """A differentiable copy into `like`'s layout, on which a kernel's code path may depend."""
    if not is_plain(like) or like.numel() == 0:
        return torch.clone
    offset = int(like.storage_offset()) % _ALIGNMENT
    contiguous = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    if like.is_contiguous() and offset == 0:
        return contiguous
    span = 1
    for stride, size in sorted(zip(like.stride(), like.shape, strict=True)):
        if size > 1 and stride < span:  # Elements that share memory could not move one by one.
            return contiguous
        span += (size - 1) * stride

    def copy(value: Tensor) -> Tensor:
        storage = value.new_zeros(offset + span).untyped_storage()
        return value.new_empty(0).set_(storage, offset, like.shape, like.stride()).copy_(value)

    return copy
