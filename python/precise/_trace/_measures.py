"""How large values are, and how far from a reference."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.nested import tensors_in
from ._tensors import numeric

BLOCK = 1 << 21  # The most elements that a measurement widens at once.


def output_tensors(output: Any) -> list[Tensor]:
    """What a model is judged by: its `logits` if it has them, else all its floating tensors."""
    return numeric(tensors_in(field(output, "logits")) or tensors_in(output))


def field(output: Any, name: str) -> Any:
    """The entry or attribute `name` of a model's output, or None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def peak(tensor: Tensor) -> float:
    """The largest finite magnitude in `tensor`, or 0 if there is none."""
    if not numeric([tensor]):
        return 0.0
    values = tensor.detach()
    if values.is_complex() or values.element_size() == 1:
        values = values.abs() if values.is_complex() else values.float()
    low, high = map(float, values.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        low, high = map(float, values.nan_to_num(0, 0, 0).aminmax())
    return max(-low, high)


def relative_error(tensors: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    """`|tensors - references| / |references|`, in the 2-norm over all of them together.

    Elements whose reference is not finite, such as masked logits, are left out. Any other inf or
    NaN, and any difference in shape, makes the error infinite.
    """
    if [t.shape for t in tensors] != [r.shape for r in references]:
        return math.inf
    error = size = 0.0
    for tensor, reference in zip(tensors, references, strict=True):
        for real, exact in pieces(tensor.detach(), reference.detach()):
            exact = exact.to(torch.promote_types(exact.dtype, torch.float64))
            keep = None if math.isfinite(norm(exact)) else exact.isfinite()
            error = math.hypot(error, norm(exact - real.to(exact.dtype), keep))
            size = math.hypot(size, norm(exact, keep))
    return ratio(error, size)


def pieces(*tensors: Tensor, whole: Collection[int] = ()) -> Iterator[tuple[Tensor, ...]]:
    """Matching parts, of about `BLOCK` elements, of tensors of one shape.

    The dimensions `whole` are not cut.
    """
    values = [torch.atleast_1d(tensor) for tensor in tensors]
    free = [dim for dim in range(values[0].dim()) if dim not in whole]
    if not free or values[0].numel() <= BLOCK:
        return iter([tuple(values)])
    longest = max(free, key=values[0].size)
    count = math.ceil(values[0].numel() / BLOCK)
    return zip(*(value.chunk(count, longest) for value in values), strict=True)


def norm(values: Tensor, keep: Tensor | None = None) -> float:
    return float(torch.linalg.vector_norm(values if keep is None else values[keep]))


def ratio(error: float, size: float) -> float:
    if error == 0:
        return 0.0
    return error / size if size and math.isfinite(error) else math.inf
