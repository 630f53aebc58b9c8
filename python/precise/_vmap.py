"""Batching rules for `torch.vmap`. The ops broadcast, so most need one call for a whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_ops = torch.ops.precise

_Dims = Sequence[int | None]


def _batched(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """`tensor` with the batch dimension first; expanded if it had none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _aligned(operand: Tensor, x: Tensor) -> Tensor:
    """Lines up the batch dimensions of `x` and of an operand that broadcasts to it."""
    size, *shape = operand.shape
    if all(length == 1 for length in shape):  # one element fits any rank
        shape = []
    return operand.reshape(size, *[1] * (x.dim() - 1 - len(shape)), *shape)


def _operands(
    operands: Sequence[Tensor | None], dims: _Dims, x: Tensor, per_sample: Sequence[bool] = ()
) -> list[Tensor | None]:
    """Aligns parameters or tables. One that needs a gradient `per_sample` is expanded."""
    sizes = [x.shape[0] if wanted else 1 for wanted in per_sample] or [1] * len(operands)
    return [
        None if operand is None else _aligned(_batched(operand, dim, size), x)
        for operand, dim, size in zip(operands, dims, sizes, strict=True)
    ]


def _grads(grads: Sequence[Any], inputs: Sequence[Any], dims: _Dims, size: int) -> Any:
    """Gives each gradient its input's shape, behind the batch dimension."""
    shaped = tuple(
        None if grad is None else grad.reshape(_batched(tensor, dim, size).shape)
        for grad, tensor, dim in zip(grads, inputs, dims, strict=True)
    )
    return shaped, tuple(None if grad is None else 0 for grad in grads)


def _sample_by_sample(op: Callable[..., Any], size: int, dims: _Dims, *args: Any) -> Any:
    def sample(argument: Any, dim: int | None, i: int) -> Any:
        if not isinstance(dim, int):
            return argument
        # An empty batch still takes one call, on zeros, to find the results' shapes.
        return argument.select(dim, i) if size else argument.sum(dim)

    results = [op(*map(sample, args, dims, [i] * len(args))) for i in range(max(size, 1))]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[:size], 0
    stacked = tuple(
        None if r[0] is None else torch.stack(r)[:size] for r in zip(*results, strict=True)
    )
    return stacked, tuple(None if result is None else 0 for result in stacked)


def _cast(info: Any, dims: _Dims, x: Tensor, dtype: torch.dtype) -> Any:
    return _ops.cast(x, dtype), dims[0]


def _srelu(info: Any, dims: _Dims, x: Tensor, *parameters: Tensor | None) -> Any:
    x = _batched(x, dims[0], info.batch_size)
    return _ops.srelu(x, *_operands(parameters, dims[1:], x)), 0


def _srelu_backward(info: Any, dims: _Dims, grad: Tensor, *args: Any) -> Any:
    *inputs, mask = args
    grad = _batched(grad, dims[0], info.batch_size)
    x = _batched(inputs[0], dims[1], info.batch_size)
    grads = _ops.srelu_backward(grad, x, *_operands(inputs[1:], dims[2:6], x, mask[1:]), mask)
    return _grads(grads, inputs, dims[1:6], info.batch_size)


def _rotary(info: Any, dims: _Dims, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    x = _batched(x, dims[0], info.batch_size)
    if x.dim() == 1:
        raise RuntimeError("precise::rotary: x must have shape (..., features), but got ()")
    return _ops.rotary(x, *_operands(args[:2], dims[1:3], x), *args[2:], **kwargs), 0


def _rotary_backward(info: Any, dims: _Dims, grad: Tensor, x: Tensor | None, *args: Any) -> Any:
    cos, sin, *options, mask = args
    grad = _batched(grad, dims[0], info.batch_size)
    x = None if x is None else _batched(x, dims[1], info.batch_size)
    tables = _operands([cos, sin], dims[2:4], grad, mask[1:])
    grads = _ops.rotary_backward(grad, x, *tables, *options, mask)
    return _grads(grads, [grad, cos, sin], [0, *dims[2:4]], info.batch_size)


def _linear(info: Any, dims: _Dims, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if dims[0] is not None and x.dim() > 1 and all(dim is None for dim in dims[1:]):
        return _ops.linear(x.movedim(dims[0], 0), *args, **kwargs), 0
    return _sample_by_sample(lambda *a: _ops.linear(*a, **kwargs), info.batch_size, dims, x, *args)


def _linear_backward(info: Any, dims: _Dims, grad: Tensor, x: Tensor | None, *args: Any) -> Any:
    mask = args[-1]
    if dims[2] is None and mask[0] and not any(mask[1:]):
        grad = _batched(grad, dims[0], info.batch_size)
        return _ops.linear_backward(grad, None, *args), (0, None, None)
    return _sample_by_sample(_ops.linear_backward, info.batch_size, dims, grad, x, *args)


def register() -> None:
    rules: list[Callable[..., Any]] = [
        _cast,
        _srelu,
        _srelu_backward,
        _rotary,
        _rotary_backward,
        _linear,
        _linear_backward,
    ]
    for rule in rules:
        torch.library.register_vmap(f"precise::{rule.__name__.removeprefix('_')}", rule)
