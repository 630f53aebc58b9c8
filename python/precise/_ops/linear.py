"""A matrix product whose operands and result each have their own dtype."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _batching, _sharding, cast
from ._batching import Dims
from ._check import Checker, holds, refuse_stray_number
from ._formulas import arithmetic_dtype
from ._op import Grads, Op
from ._sharding import Placed, Shape


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """``x @ weight.T + bias`` for operands of any floating dtypes, without a wide copy of ``x``.

    Arithmetic is float64 if any operand or the result is, else float32, and is rounded once.
    Autocast narrows nothing.

    Args:
        x: Shape ``(..., in_features)``.
        weight: Shape ``(out_features, in_features)``.
        bias: Shape ``(out_features,)``.
        out_dtype: The result's dtype; ``x``'s if omitted.
    """
    refuse_stray_number("linear", "out_dtype", out_dtype)
    return torch.ops.precise.linear(x, weight, bias, out_dtype=out_dtype)


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """See :func:`precise.linear`. Unlike it, this leaves autocast on."""
    out_dtype = out_dtype or x.dtype
    operands = [x, weight] if bias is None else [x, weight, bias]
    dtype = arithmetic_dtype(out_dtype, *(operand.dtype for operand in operands))
    return cast.reference(
        torch.nn.functional.linear(*(cast.reference(o, dtype) for o in operands)), out_dtype
    )


def decomposition(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    out_dtype = out_dtype or x.dtype
    dtype = arithmetic_dtype(out_dtype, *(t.dtype for t in (x, weight, bias) if t is not None))
    return cast.decomposition(reference(x, weight, bias, out_dtype=dtype), out_dtype)


def _backward_decomposition(
    grad_output: Tensor,
    x: Tensor | None,
    weight: Tensor,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    mask: Sequence[bool],
) -> Grads:
    dtype = arithmetic_dtype(grad_output.dtype, weight.dtype, x_dtype, bias_dtype or x_dtype)
    grad = grad_output.to(dtype)
    rows = grad.unsqueeze(0).flatten(0, -2)
    # The op and not its formula, whose own derivative would follow autocast.
    grad_x = linear(grad, weight.T, out_dtype=x_dtype) if mask[0] else None
    grad_weight = grad_bias = None
    if mask[1] and x is not None:
        grad_weight = linear(rows.T, x.unsqueeze(0).flatten(0, -2).T, out_dtype=weight.dtype)
    if mask[2] and bias_dtype is not None:
        grad_bias = cast.decomposition(rows.sum(0), bias_dtype)
    return grad_x, grad_weight, grad_bias


def _check_weight(check: Checker, weight: Tensor, dim: int) -> None:
    """The last size of the first argument must be the weight's size in `dim`."""
    first, shape = check.first, tuple(check.tensor("weight", weight).shape)
    if len(shape) != 2:
        check.fail(f"weight must have shape (out_features, in_features), but got {shape}")
    if first.dim() == 0 or not holds(first.shape[-1] == shape[dim]):
        check.fail(
            f"{check.first_name} must have shape (..., {shape[dim]}) for a weight of shape "
            f"{shape}, but got {tuple(first.shape)}"
        )


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> None:
    check = Checker("linear", "x", x)
    _check_weight(check, weight, 1)
    if bias is not None:
        check.shape("bias", check.tensor("bias", bias), weight.shape[:1])
    check.dtype("out_dtype", out_dtype or x.dtype)


def _check_backward(grad_output: Tensor, x: Tensor | None, *arguments: Any) -> None:
    weight, x_dtype, bias_dtype, mask = arguments
    check = Checker("linear_backward", "grad_output", grad_output)
    _check_weight(check, weight, 0)
    check.dtype("x_dtype", x_dtype)
    if mask[1]:
        check.shape("x", check.tensor("x", x), (*grad_output.shape[:-1], weight.shape[1]))
    if bias_dtype is not None:
        check.dtype("bias_dtype", bias_dtype)
    elif mask[2]:
        check.fail("the bias's gradient needs bias_dtype, but got None")


def _batch(info: Any, dims: Dims, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    op = partial(torch.ops.precise.linear, **kwargs)
    if all(dim is None for dim in dims[1:]):
        return op(x.movedim(dims[0], 0), *args), 0
    return _batching.sample_by_sample(op, info.batch_size, dims, x, *args)


def _batch_backward(info: Any, dims: Dims, grad: Tensor, x: Tensor | None, *args: Any) -> Any:
    mask = args[-1]
    if dims[2] is None and mask[0] and not any(mask[1:]):
        grad = _batching.batched(grad, dims[0], info.batch_size)
        return torch.ops.precise.linear_backward(grad, None, *args), (0, None, None)
    return _batching.sample_by_sample(
        torch.ops.precise.linear_backward, info.batch_size, dims, grad, x, *args
    )


def _shard(dim: int | None, x: Shape, *_: Any) -> Placed:
    dim = _sharding.unless_last(dim, x)  # Partial products would each be rounded.
    return [dim], [dim, None, None]


def _shard_backward(dim: int | None, grad: Shape, *_: Any) -> Placed:
    dim = _sharding.unless_last(dim, grad)
    return [dim, *_sharding.grads(dim, [None, None])], [dim, dim, None]


OPS = [
    Op(
        "linear(Tensor x, Tensor weight, Tensor? bias=None, *, ScalarType? out_dtype=None) "
        "-> Tensor",
        function=linear,
        reference=reference,
        decomposition=decomposition,
        check=_check,
        batching=_batch,
        sharding=_shard,
    ),
    Op(
        "linear_backward(Tensor grad_output, Tensor? x, Tensor weight, ScalarType x_dtype, "
        "ScalarType? bias_dtype, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
        decomposition=_backward_decomposition,
        check=_check_backward,
        batching=_batch_backward,
        sharding=_shard_backward,
    ),
]
