"""The ops in plain PyTorch, written to be read. They are differentiable, and check nothing."""

import math

import torch
from torch import Tensor

__all__ = ["cast", "linear", "rotary", "srelu"]


def _arithmetic_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def srelu(
    x: Tensor,
    threshold_l: Tensor | float | None = None,
    threshold_r: Tensor | float | None = None,
    alpha_l: Tensor | float | None = None,
    alpha_r: Tensor | float | None = None,
) -> Tensor:
    """See :func:`precise.srelu`."""
    wide = x.to(_arithmetic_dtype(x.dtype))

    def widen(parameter: Tensor | float | None, default: float) -> Tensor:
        if not isinstance(parameter, Tensor):
            return wide.new_full((), default if parameter is None else parameter)
        return (parameter.reshape(()) if parameter.numel() == 1 else parameter).to(wide.dtype)

    t_l, t_r = widen(threshold_l, -0.8), widen(threshold_r, 0.8)
    a_l, a_r = widen(alpha_l, 0.1), widen(alpha_r, 0.1)
    right, left = wide >= t_r, wide <= t_l
    # Parameters are selected before any arithmetic, so an infinite x reaches only its own.
    unused = wide.new_ones(())  # torch 2.11 cannot export a `where` of a number to ONNX
    threshold = torch.where(right, t_r, torch.where(left, t_l, unused))
    alpha = torch.where(right, a_r, torch.where(left, a_l, unused))
    return torch.where(right | left, threshold + alpha * (wide - threshold), wide).to(x.dtype)


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """See :func:`precise.rotary`."""
    out_dtype = out_dtype or x.dtype
    dtype = _arithmetic_dtype(x.dtype, cos.dtype, sin.dtype, out_dtype)
    x, cos, sin = (cast(tensor, dtype) for tensor in (x, cos, sin))
    pairs = cos.shape[-1]
    if interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1 if interleaved else -2)
    return cast(torch.cat([turned.flatten(-2), x[..., 2 * pairs :]], dim=-1), out_dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """See :func:`precise.linear`. Unlike it, this leaves autocast on."""
    out_dtype = out_dtype or x.dtype
    operands = [x, weight] if bias is None else [x, weight, bias]
    dtype = _arithmetic_dtype(out_dtype, *(operand.dtype for operand in operands))
    return cast(torch.nn.functional.linear(*(cast(o, dtype) for o in operands)), out_dtype)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """See :func:`precise.cast`. Unlike it, this rounds gradients as ``Tensor.to`` does."""
    if x.dtype != torch.float64 or dtype.itemsize > 2:
        return x.to(dtype)  # at most one rounding
    # Round in float64 to a multiple of the target's spacing at x. `to` then has nothing to round.
    info = torch.finfo(dtype)
    value = x.detach()
    magnitude = value.abs().clamp(info.smallest_normal, info.max)
    power_of_two = magnitude / (2 * torch.frexp(magnitude).mantissa)
    spacing = power_of_two * info.eps
    rounded = torch.round(value / spacing) * spacing
    # `value - x` is zero, and carries the gradient.
    return torch.where(value.abs() < math.inf, rounded - (value - x), x).to(dtype)
