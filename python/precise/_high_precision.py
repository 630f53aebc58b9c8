"""Run any function in a wide dtype, with one rounding on the way out."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from . import _native, functional, reference
from .amp._nested import map_tensors
from .amp._region import has_autocast

_P = ParamSpec("_P")
_R = TypeVar("_R")

_HALF = (torch.float16, torch.bfloat16)
_WIDE = (torch.float32, torch.float64)


@overload
def high_precision(
    fn: Callable[_P, _R], *, dtype: torch.dtype = ..., out_dtype: torch.dtype | None = ...
) -> Callable[_P, _R]: ...


@overload
def high_precision(
    fn: None = ..., *, dtype: torch.dtype = ..., out_dtype: torch.dtype | None = ...
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...


def high_precision(
    fn: Any = None, *, dtype: torch.dtype = torch.float64, out_dtype: torch.dtype | None = None
) -> Any:
    """Wrap a function or method so that it computes in ``dtype`` and rounds its results once.

    Autocast is off inside. Floating tensors among the arguments, nested ones too, are widened to
    ``dtype`` (never narrowed), and floating tensors in the result are rounded to nearest even.
    The arguments' gradients can be differentiated again, and are rounded once too wherever the
    extension is loaded. Integer and complex tensors are left alone, as is a module's own state:
    :func:`precise.pin` that.

    Args:
        fn: Any callable. Leave it out to get a decorator with the other arguments applied.
        dtype: ``torch.float64`` or ``torch.float32``.
        out_dtype: The dtype of the results. By default that of the first floating argument, in the
            order of ``fn``'s signature; if there is none, results stay as ``fn`` returned them.

    Example:
        >>> @precise.high_precision
        ... def variance(x):
        ...     return x.square().mean() - x.mean().square()
    """
    if dtype not in _WIDE:
        raise TypeError(f"high_precision: dtype must be float32 or float64, got {dtype!r}")
    if out_dtype not in (None, *_HALF, *_WIDE):
        raise TypeError(
            "high_precision: out_dtype must be None, float16, bfloat16, float32 or float64, "
            f"got {out_dtype!r}"
        )
    if fn is None:
        return functools.partial(high_precision, dtype=dtype, out_dtype=out_dtype)
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(high_precision(fn.__func__, dtype=dtype, out_dtype=out_dtype))
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(
            f"high_precision: fn must be a function, a method or a callable object, got {fn!r}; "
            "pass dtypes by keyword, and decorate a class's method rather than the class"
        )
    parameters = _parameter_names(fn)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _call(fn, args, kwargs, parameters, dtype, out_dtype)

    if torch.compiler.is_compiling():
        return wrapper
    # torch.compile caches by code object, and gives up after a few entries for one.
    wrapper.__code__ = wrapper.__code__.replace()
    # A callable object's __dict__, such as a module's, is its state and not metadata.
    updated = functools.WRAPPER_UPDATES if inspect.isfunction(fn) else ()
    return functools.update_wrapper(wrapper, fn, updated=updated)


def _parameter_names(fn: Callable[..., Any]) -> tuple[str, ...]:
    if isinstance(fn, torch.nn.Module):
        fn = fn.forward
    if torch.compiler.is_compiling():  # It cannot trace inspect.signature of a local function.
        return fn.__code__.co_varnames if hasattr(fn, "__code__") else ()
    try:
        return tuple(inspect.signature(fn).parameters)
    except (TypeError, ValueError):  # Most built-in functions have no signature.
        return ()


def _call(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parameters: Sequence[str],
    dtype: torch.dtype,
    out_dtype: torch.dtype | None,
) -> Any:
    device_types = ["cpu", "cuda"]
    floating: list[tuple[Tensor, Tensor]] = []

    def widen(tensor: Tensor) -> Tensor:
        if tensor.device.type not in device_types:
            device_types.append(tensor.device.type)
        if not tensor.is_floating_point():
            return tensor
        # A tensor passed twice is widened once, so that its gradient is summed before rounding.
        for original, wide in floating:
            if original is tensor:
                return wide
        wide = tensor if tensor.dtype == torch.float64 else _cast(tensor, dtype)
        floating.append((tensor, wide))
        return wide

    args = map_tensors(widen, args)
    # In the signature's order, so that the order of a call's keywords cannot change the result.
    names = [name for name in parameters if name in kwargs]
    names += [name for name in kwargs if name not in parameters]
    kwargs = {name: map_tensors(widen, kwargs[name]) for name in names}

    result = _without_autocast(device_types, lambda: fn(*args, **kwargs))
    if out_dtype is None and not floating:
        return result
    target = out_dtype or floating[0][0].dtype
    return map_tensors(lambda t: _cast(t, target) if t.is_floating_point() else t, result)


def _without_autocast(device_types: list[str], run: Callable[[], _R]) -> _R:
    # Recursion, because torch.compile cannot trace torch.autocast in an ExitStack.
    for index, kind in enumerate(device_types):
        if has_autocast(kind) and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return _without_autocast(device_types[index + 1 :], run)
    return run()


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Tensor.to rounds twice only from float64 to 16 bits. Widening does that to the gradient.
    ends = (tensor.dtype, dtype)
    rounds_twice = torch.float64 in ends and (tensor.dtype in _HALF or dtype in _HALF)
    if not rounds_twice or tensor.layout != torch.strided:
        return tensor.to(dtype)
    return (functional.cast if _native.is_loaded() else reference.cast)(tensor, dtype)
