"""How much a small change to a value inside a model changes its output.

Note [Ranking by random directions]
Let `g` be the gradient, at a value, of the outputs' product with a standard normal direction. If
the elements of the value change by independent amounts `d`, the outputs' squared error grows by
the mean of `sum((g * d) ** 2)`, to first order. So one backward pass weighs every value at once.
This is blind to overflow and to discrete choices.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ._measures import pieces

_K = TypeVar("_K")


def normal_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Standard normal values from a CPU generator, the same on every device."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    values = torch.randn(tensor.shape, generator=generator, dtype=dtype, device="cpu")
    return values.to(tensor.device)


def relative_directions(outputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
    """A random direction for each output, scaled so that errors are relative to them all."""
    size = math.hypot(*(_norm(output.detach()) for output in outputs)) or 1.0
    return [normal_like(output, generator).div_(size) for output in outputs]


def squared_effect(
    gradient: Tensor, change: Tensor, together: Sequence[int] = (), less: Tensor | None = None
) -> float:
    """One direction's estimate for `change - less`.

    Changes along the dimensions `together` are not independent.
    """
    given = [gradient, change] if less is None else [gradient, change, less.expand_as(change)]
    total = 0.0
    for part, amount, *common in pieces(*given, whole=together):
        effect = part * (amount - common[0] if common else amount)
        total += _norm(effect.sum(tuple(together)) if together else effect) ** 2
    return total


def sensitivities(
    outputs: Sequence[Tensor], sites: Mapping[_K, tuple[Tensor, Tensor | None]], probes: int = 2
) -> dict[_K, float]:
    """The squared relative error that each `(tensor, change)` adds to `outputs`.

    A change of None stands for the tensor itself. The graph is kept.
    """
    costs = dict.fromkeys(sites, 0.0)
    live = {key: site for key, site in sites.items() if site[0].requires_grad}
    reached = [index for index, output in enumerate(outputs) if output.requires_grad]
    generator = torch.Generator().manual_seed(0)
    for _ in range(probes if live and reached else 0):
        directions = relative_directions(outputs, generator)
        gradients = torch.autograd.grad(
            [outputs[index] for index in reached],
            [tensor for tensor, _ in live.values()],
            [directions[index] for index in reached],
            retain_graph=True,
            allow_unused=True,
        )
        for (key, (tensor, change)), gradient in zip(live.items(), gradients, strict=True):
            if gradient is not None:
                amount = (tensor if change is None else change).detach()
                costs[key] += squared_effect(gradient, amount) / probes
    return costs


def _norm(values: Tensor) -> float:
    """The 2-norm of the finite elements."""
    norm = float(torch.linalg.vector_norm(values))
    if math.isfinite(norm):
        return norm
    finite = values[values.isfinite()]
    return float(torch.linalg.vector_norm(finite.abs().cpu().double()))
