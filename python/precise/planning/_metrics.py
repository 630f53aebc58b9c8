"""How far an output is from the reference, and in which directions that counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._trace import output_tensors
from .._trace._measures import norm, pieces, ratio
from .._trace._sensitivity import normal_like, relative_directions

_BLOCK = 2**19  # The most logits that are held in float64 at once.


class Metric:
    """The error of one batch is a pair of sums. Those of all batches add up to the figure."""

    name: str
    power = 1  # The figure to this power grows as the square of a small change.

    def sums(self, output: Any, reference: Any) -> tuple[float, float]:
        raise NotImplementedError

    def figure(self, total: float, weight: float) -> float:
        return total / weight if weight else 0.0

    def directions(self, outputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        """Random directions, as in Note [Ranking by random directions]."""
        raise NotImplementedError


class _L2(Metric):
    name, power = "l2", 2

    def sums(self, output: Any, reference: Any) -> tuple[float, float]:
        error = size = 0.0
        for pair in zip(output_tensors(output), output_tensors(reference), strict=True):
            for found, exact in pieces(*pair):
                exact = exact.to("cpu", torch.promote_types(exact.dtype, torch.float64))
                keep = None if math.isfinite(norm(exact)) else exact.isfinite()
                error += norm(found.to(exact) - exact, keep) ** 2
                size += norm(exact, keep) ** 2
        return error, size

    def figure(self, total: float, weight: float) -> float:
        return math.sqrt(ratio(total, weight))

    def directions(self, outputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        return relative_directions(outputs, generator)


class _KL(Metric):
    name = "kl"

    def sums(self, output: Any, reference: Any) -> tuple[float, float]:
        total, positions = 0.0, 0
        for pair in zip(output_tensors(output), output_tensors(reference), strict=True):
            width = torch.atleast_1d(pair[1]).shape[-1]
            parts = [logits.reshape(-1, width).split(max(_BLOCK // width, 1)) for logits in pair]
            for found, exact in zip(*parts, strict=True):
                log_q, log_p = (t.to("cpu", torch.float64).log_softmax(-1) for t in (found, exact))
                terms = (log_p.exp() * (log_p - log_q)).where(log_p > -math.inf, 0)
                total += max(float(terms.sum()), 0.0)
                positions += len(exact)
        return total, positions

    def directions(self, outputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        # Their covariance is half of the Fisher matrix diag(p) - p p^T, the curvature of the KL.
        positions = sum(logits.numel() // torch.atleast_1d(logits).shape[-1] for logits in outputs)
        directions = [normal_like(logits, generator) for logits in outputs]
        for pair in zip(outputs, directions, strict=True):
            for logits, direction in pieces(*pair, whole=[max(pair[0].dim() - 1, 0)]):
                p = logits.detach().softmax(-1, dtype=torch.float32).nan_to_num_(0)
                direction.mul_(p.sqrt())
                direction.sub_(p.mul_(direction.sum(-1, keepdim=True)))
                direction.div_(math.sqrt(2 * positions))
        return directions


class _Function(Metric):
    power = 0  # Unknown.

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self._function = function

    def sums(self, output: Any, reference: Any) -> tuple[float, float]:
        value = self._function(output, reference)
        try:
            return float(value), 1
        except (TypeError, ValueError, RuntimeError):
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TypeError(f"plan: metric must return one number, got {got}") from None

    def directions(self, outputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        # The function may care for any of the outputs, however small its values are.
        return [relative_directions([output], generator)[0] for output in outputs]


def find_metric(metric: object) -> Metric:
    if callable(metric):
        return _Function(metric)
    if isinstance(metric, str) and metric in ("l2", "kl"):
        return _L2() if metric == "l2" else _KL()
    error = ValueError if isinstance(metric, str) else TypeError
    raise error(
        f"plan: metric must be 'l2', 'kl' or a function of (output, reference), got {metric!r}"
    )


def is_sound(output: Any, reference: Any) -> bool:
    """Whether `output` has the shapes of `reference`, and is finite wherever that is."""
    found, exact = output_tensors(output), output_tensors(reference)
    return [t.shape for t in found] == [t.shape for t in exact] and all(
        math.isfinite(float(tensor.sum())) or bool((tensor.isfinite() | ~other.isfinite()).all())
        for tensor, other in zip(found, exact, strict=True)
    )
