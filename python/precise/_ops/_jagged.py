"""Runs the ops on jagged nested tensors, in one call on all their values.

Cutting a tensor into sequences is like sharding it, so an op's sharding rule already says which
operands must be cut alike, and which results are. See Note [Sharding rules]. The private API of
nested tensors is used here, and only here.
"""

from collections.abc import Collection
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._import_hook import when_imported
from ._op import Op


def register(ops: Collection[Op]) -> None:
    failure = "precise's ops cannot take jagged tensors"
    when_imported("torch.nested._internal.nested_tensor", partial(_register, ops), failure)


def _register(ops: Collection[Op]) -> None:
    from torch.nested._internal.nested_tensor import NestedTensor

    for op in ops:
        if not op.mutated:
            torch.library.register_torch_dispatch(op.overload, NestedTensor, partial(_run, op))


def _is_jagged(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_nested


def _run(op: Op, cls: Any, overload: Any, types: Any, args: Any, kwargs: Any) -> Any:
    from torch.nested._internal.ops import extract_kwargs

    names = [argument.name for argument in op.arguments]
    first = args[0]

    def fail(message: str) -> NoReturn:
        raise RuntimeError(f"precise::{op.name}: {message}")

    if not _is_jagged(first):
        jagged = next(name for name, a in zip(names, args, strict=False) if _is_jagged(a))
        fail(f"{jagged} may be jagged only if {names[0]} is")
    ragged = first._ragged_idx
    shapes = [a.shape if isinstance(a, Tensor) else a for a in args]
    outputs, along_sequence = op.sharding(ragged, *shapes)
    along_batch = op.sharding(0, *shapes)[1]
    if along_sequence[0] is None:
        fail(
            f"{names[0]} has shape {tuple(first.shape)}, but dimension {ragged} must not be ragged"
        )
    for i, argument in enumerate(args):
        varies = any(p is not None for p in [*along_sequence[i : i + 1], *along_batch[i : i + 1]])
        if _is_jagged(argument):
            fits = varies and argument.dim() == first.dim()
            fits = fits and argument.shape[ragged] == first.shape[ragged]
        else:
            fits = not (isinstance(argument, Tensor) and varies)
        if not fits:
            fail(
                f"{names[i]} has shape {tuple(argument.shape)}. With a jagged {names[0]} of shape "
                f"{tuple(first.shape)}, it must be a plain tensor that is the same for every "
                "sequence and position, or be jagged with the same offsets"
            )

    # A batch of one long sequence has the same rank, so the other operands broadcast as before.
    values = [a._values[None] if _is_jagged(a) else a for a in args]
    if "output_mask" in names and first.lengths() is not None:
        # What lies between the sequences must not reach a sum: its gradient is 0, its value 1.
        inside = _inside_sequences(first).view(-1, *[1] * (first.dim() - 1 - ragged))
        for i, argument in enumerate(args):
            if _is_jagged(argument):
                values[i] = torch.where(inside, values[i], int(i > 0))

    def wrapped(result: Tensor | None, place: Any) -> Tensor | None:
        if result is None or not isinstance(place, int):
            return result
        return cls(result[0], **extract_kwargs(first))

    results = overload(*values, **kwargs)
    if isinstance(results, Tensor):
        return wrapped(results, outputs[0])
    return tuple(map(wrapped, results, outputs))


def _inside_sequences(x: Any) -> Tensor:
    """For each position of the values, whether it belongs to a sequence."""
    starts, ones = x.offsets()[:-1], torch.ones_like(x.lengths())
    edges = ones.new_zeros(x._values.shape[x._ragged_idx - 1] + 1)
    edges = edges.index_add(0, starts, ones).index_add(0, starts + x.lengths(), -ones)
    return edges.cumsum(0)[:-1] > 0
