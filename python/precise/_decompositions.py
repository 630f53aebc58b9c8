"""The ops in terms of ATen ops that ONNX also has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native, reference
from .reference import _arithmetic_dtype

_Grads = tuple[Tensor | None, ...]


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for ``ExportedProgram.run_decompositions`` that replaces the ops with ATen ops.

    The result runs without this package, and exports to ONNX. It keeps the ops' arithmetic dtype
    and single rounding, but not their speed or their small use of memory. Each call returns a new
    dict, which may be merged with ``torch.export.default_decompositions()``.

    Example:
        >>> program = torch.export.export(model, (x,)).run_decompositions(precise.decompositions())
    """
    if not _native.is_loaded():
        raise RuntimeError(_native.failure)
    ops = torch.ops.precise
    return {
        ops.cast.default: _cast,
        ops.srelu.default: _srelu,
        ops.srelu_backward.default: _srelu_backward,
        ops.rotary.default: _rotary,
        ops.rotary_backward.default: _rotary_backward,
        ops.linear.default: _linear,
        ops.linear_backward.default: _linear_backward,
    }


def _laid_out_like(y: Tensor, x: Tensor) -> Tensor:
    """Gives `y` the op's memory layout, on which a later `view` may depend."""
    order = x.dim_order()
    if y.dim_order() == order:
        return y
    return y.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds in float64, so that `to` has nothing left to round. ONNX has no frexp or bit cast."""
    if x.dtype != torch.float64 or dtype.itemsize > 2:
        return x.to(dtype, copy=True)
    info = torch.finfo(dtype)
    # Exporters keep constants in float32, and drop an addition of nearly zero. So all constants
    # here are float32 numbers, and those that are added are large.
    units = x / info.smallest_normal
    # Veltkamp's splitting leaves the leading bits, rounded to nearest even.
    scaled = x * (2.0**52 * info.eps) + x
    normal = scaled - (scaled - x)
    # Subnormals are evenly spaced, as float64 numbers are near this one.
    shift = 1.5 * 2.0**52 * info.eps
    subnormal = (units + shift - shift) * info.smallest_normal
    rounded = torch.where(units.abs() < 1, subnormal, normal)
    # What is sure to become zero or infinite, and NaN, is left to `to`.
    in_range = (units.abs() > info.eps / 2) & (x.abs() / 2 < info.max)
    return torch.where(in_range, rounded, x).to(dtype)


def _sum_like(terms: Tensor, like: Tensor) -> Tensor:
    total = terms.sum().view(like.shape) if like.numel() == 1 else terms.sum_to_size(like.shape)
    return _cast(total, like.dtype)


def _srelu(x: Tensor, *parameters: Tensor | None) -> Tensor:
    return _laid_out_like(reference.srelu(x, *parameters), x)


def _srelu_backward(grad_output: Tensor, x: Tensor, *arguments: Any) -> _Grads:
    *parameters, mask = arguments
    grad, wide = (tensor.to(_arithmetic_dtype(x.dtype)) for tensor in (grad_output, x))
    t_l, t_r, a_l, a_r = (
        wide.new_full((), default) if p is None else p.squeeze() if p.numel() == 1 else p
        for p, default in zip(parameters, (-0.8, 0.8, 0.1, 0.1), strict=True)
    )
    t_l, t_r, a_l, a_r = (p.to(wide.dtype) for p in (t_l, t_r, a_l, a_r))
    right = wide >= t_r
    left = (wide <= t_l) & ~right
    grad_x = torch.where(right, grad * a_r, torch.where(left, grad * a_l, grad)).to(x.dtype)
    zero = wide.new_zeros(())
    partials = (left, 1 - a_l), (right, 1 - a_r), (left, wide - t_l), (right, wide - t_r)
    return _laid_out_like(grad_x, x) if mask[0] else None, *(
        _sum_like(torch.where(piece, grad * partial, zero), parameter) if wanted else None
        for (piece, partial), parameter, wanted in zip(partials, parameters, mask[1:], strict=True)
    )


def _rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out_dtype = out_dtype or x.dtype
    dtype = _arithmetic_dtype(x.dtype, cos.dtype, sin.dtype, out_dtype)
    y = reference.rotary(x, cos, sin, interleaved, out_dtype=dtype)
    return _laid_out_like(_cast(y, out_dtype), x)


def _rotary_backward(
    grad_output: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    x_dtype: torch.dtype,
    mask: Sequence[bool],
) -> _Grads:
    grad_x = _rotary(grad_output, cos, -sin, interleaved, out_dtype=x_dtype) if mask[0] else None
    if x is None:
        return grad_x, None, None
    dtype = _arithmetic_dtype(grad_output.dtype, cos.dtype, sin.dtype, x_dtype)
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    grad_a, grad_b, a, b = (t[..., s].to(dtype) for t in (grad_output, x) for s in (first, second))
    return (
        grad_x,
        _sum_like(grad_a * a + grad_b * b, cos) if mask[1] else None,
        _sum_like(grad_b * a - grad_a * b, sin) if mask[2] else None,
    )


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    out_dtype = out_dtype or x.dtype
    dtype = _arithmetic_dtype(out_dtype, *(t.dtype for t in (x, weight, bias) if t is not None))
    return _cast(reference.linear(x, weight, bias, out_dtype=dtype), out_dtype)


def _linear_backward(
    grad_output: Tensor,
    x: Tensor | None,
    weight: Tensor,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    mask: Sequence[bool],
) -> _Grads:
    dtype = _arithmetic_dtype(grad_output.dtype, weight.dtype, x_dtype, bias_dtype or x_dtype)
    grad = grad_output.to(dtype)
    rows = grad.unsqueeze(0).flatten(0, -2)
    grad_x = _linear(grad, weight.T, out_dtype=x_dtype) if mask[0] else None
    grad_weight = grad_bias = None
    if mask[1] and x is not None:
        grad_weight = _linear(rows.T, x.unsqueeze(0).flatten(0, -2).T, out_dtype=weight.dtype)
    if mask[2] and bias_dtype is not None:
        grad_bias = _cast(rows.sum(0), bias_dtype)
    return grad_x, grad_weight, grad_bias
