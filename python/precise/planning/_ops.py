"""What the planner knows of torch's functions other than products, which is by their names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._core.compiling import call_while_compiling

NARROW = (torch.float16, torch.bfloat16)

# These refuse a mixture of floating dtypes, on some device at least.
STRICT = {
    *("layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm", "prelu", "lerp"),
    *("grid_sample", "cross", "cdist", "complex", "polar", "binary_cross_entropy", "nll_loss"),
    *("cross_entropy", "scatter", "scatter_add", "scatter_reduce", "masked_scatter", "index_add"),
    *("index_put", "index_copy", "index_reduce", "embedding_bag", "isclose", "allclose", "vdot"),
}
# So do these, which write to their first argument.
STRICT_WRITES = {
    *("scatter_", "scatter_add_", "scatter_reduce_", "masked_scatter_", "index_add_", "lerp_"),
    *("index_put_", "index_copy_", "index_reduce_", "put_", "addmm_", "addmv_", "baddbmm_"),
    "__setitem__",
}
# These pick rows out of a table, which may be far larger than their result.
LOOKUPS = {"embedding", "__getitem__", "index_select", "gather", "take_along_dim"}
# These move or pick values, and round none.
EXACT = {
    *LOOKUPS,
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "clone", "contiguous", "pad"),
    *("reshape", "flatten", "repeat", "repeat_interleave", "tile", "roll", "flip", "tril", "triu"),
    *("relu", "relu_", "neg", "abs", "clamp", "clamp_", "max", "amax", "min", "amin", "topk"),
    *("sort", "max_pool1d", "max_pool2d", "max_pool3d", "where", "masked_fill", "masked_fill_"),
    *("unfold", "pixel_shuffle", "dropout", "zero_", "zeros", "zeros_like", "new_zeros"),
}
_CASTS = {"to", "type", "type_as", "half", "bfloat16", "float", "double", "cast"}
_AUGMENTED = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__setitem__"}


@call_while_compiling  # Or the name is not known as a string there.
def name_of(func: Any) -> str:
    return getattr(func, "__name__", "")


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether the call writes to its first argument."""
    if name.endswith("__"):
        return name in _AUGMENTED
    return name.endswith("_") or kwargs.get("inplace") is True


def is_cast(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call converts its first argument to a dtype, and does not merely move it."""
    if name not in ("to", "type"):
        return name in _CASTS
    return any(isinstance(a, (torch.dtype, Tensor)) for a in (*args[1:], *kwargs.values()))


def floats_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The floating tensors among a torch function's arguments, which nest one level at most."""
    found = []
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, Tensor) and item.is_floating_point():
                found.append(item)
    return found


def map_floats(
    fn: Callable[[Tensor], Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with `fn` applied to `floats_in` them."""

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return fn(value) if value.is_floating_point() else value
        if type(value) in (list, tuple):
            return type(value)([convert(item) for item in value])
        return value

    return [convert(a) for a in args], {key: convert(value) for key, value in kwargs.items()}


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in NARROW else tensor


def run_in_float32(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The call, with float32 for each 16-bit operand and each 16-bit dtype that it asks for."""
    args = [torch.float32 if isinstance(a, torch.dtype) and a in NARROW else a for a in args]
    if kwargs.get("dtype") in NARROW:
        kwargs = {**kwargs, "dtype": torch.float32}
    if name not in _CASTS:
        return _run_converted(widen, name, func, args, kwargs)
    source = args[0]
    if isinstance(source, Parameter) and source.dim() > 1 and source.dtype in NARROW:
        return source  # A weight on its way to a product, which would only round it again.
    if name in ("half", "bfloat16"):
        return source.float()
    like, kwargs = map_floats(lambda t: widen(t.new_empty(0)), args[1:], kwargs)
    return func(source, *like, **kwargs)


def run_strict(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An op of `STRICT` or `STRICT_WRITES`, on operands that are made to agree."""
    if not is_mixed(floats_in(args, kwargs)):
        return func(*args, **kwargs)
    dtype = args[0].dtype if name in STRICT_WRITES else widest(floats_in(args, kwargs))
    return _run_converted(lambda t: t.to(dtype), name, func, args, kwargs)


def is_mixed(tensors: Sequence[Tensor]) -> bool:
    return any(tensor.dtype != tensors[0].dtype for tensor in tensors[1:])


def widest(tensors: Sequence[Tensor]) -> torch.dtype:
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def _run_converted(
    convert: Callable[[Tensor], Tensor],
    name: str,
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    new_args, new_kwargs = map_floats(convert, args, kwargs)
    result = func(*new_args, **new_kwargs)
    if is_in_place(name, kwargs) and new_args[0] is not args[0]:
        return args[0].copy_(new_args[0])
    if name in ("batch_norm", "instance_norm") and (
        kwargs.get("training") or kwargs.get("use_input_stats")
    ):
        # They have updated the converted copies of their running statistics.
        old, new = dict(enumerate(args)) | kwargs, dict(enumerate(new_args)) | new_kwargs
        for key in (1, 2, "running_mean", "running_var"):
            if old.get(key) is not new.get(key):
                old[key].copy_(new[key].detach())
    return result
