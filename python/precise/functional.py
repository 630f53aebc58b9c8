"""The ops, typed and documented. Each is also `torch.ops.precise.<name>`."""

import numbers

import torch
from torch import Tensor

__all__ = ["cast", "linear", "rotary", "srelu"]


def srelu(
    x: Tensor,
    threshold_l: Tensor | float | None = None,
    threshold_r: Tensor | float | None = None,
    alpha_l: Tensor | float | None = None,
    alpha_r: Tensor | float | None = None,
) -> Tensor:
    """The S-shaped rectified linear unit of Jin et al. (arXiv:1512.07030).

    ``t_r + a_r * (x - t_r)`` where ``x >= t_r``, else ``t_l + a_l * (x - t_l)`` where
    ``x <= t_l``, else ``x``. Arithmetic is float32, or float64 for a float64 ``x``, and is rounded
    once to ``x``'s dtype. Under autocast ``x`` takes the region's dtype and the parameters keep
    theirs.

    Each parameter is a number, or a tensor of any floating dtype that has one element or
    broadcasts to ``x`` from the right: ``(C, 1, 1)`` is one value per channel of an NCHW tensor.

    Args:
        x: The input.
        threshold_l: Where the left piece ends; -0.8 if omitted.
        threshold_r: Where the right piece begins; 0.8 if omitted.
        alpha_l: The left slope; 0.1 if omitted.
        alpha_r: The right slope; 0.1 if omitted.
    """
    return torch.ops.precise.srelu(
        x,
        _as_tensor(threshold_l, x),
        _as_tensor(threshold_r, x),
        _as_tensor(alpha_l, x),
        _as_tensor(alpha_r, x),
    )


def _as_tensor(parameter: Tensor | float | None, x: Tensor) -> Tensor | None:
    if isinstance(parameter, numbers.Real) and isinstance(x, Tensor):
        # Filled on the device: a copy from the host would synchronise, and break graph capture.
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        return torch.full((), parameter, dtype=dtype, device=x.device)
    return parameter  # type: ignore[return-value]  # the op reports a wrong type


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Rotary position embedding: ``(a, b) -> (a * cos - b * sin, a * sin + b * cos)``.

    Arithmetic is float64 if any operand or the result is, else float32, and is rounded once.
    Autocast narrows nothing.

    Args:
        x: Shape ``(..., D)``.
        cos: Shape ``(..., R / 2)``, one column per pair; its other dimensions broadcast to ``x``'s.
            The first ``R <= D`` features turn and the rest pass through.
        sin: Like ``cos``.
        interleaved: Pair features ``(2i, 2i + 1)`` rather than ``(i, i + R / 2)``.
        out_dtype: The result's dtype; ``x``'s if omitted.
    """
    return torch.ops.precise.rotary(x, cos, sin, interleaved, out_dtype=out_dtype)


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
    return torch.ops.precise.linear(x, weight, bias, out_dtype=out_dtype)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of ``x`` in ``dtype``, rounded once to nearest even; so is its gradient.

    In torch 2.11 to 2.14, ``x.to(dtype)`` takes float64 to 16 bits by way of float32, and so can
    round the wrong way.
    """
    return torch.ops.precise.cast(x, dtype)
