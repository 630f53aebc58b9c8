"""Weighing roundings by their effect on the output. See Note [Ranking by random directions]."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._trace import unobserved
from .._trace._measures import norm
from .._trace._sensitivity import normal_like, squared_effect
from ._ledger import ALWAYS, Ledger
from ._metrics import Metric

Entries = Sequence[tuple[int, float]]  # Masks, each with the sign under which a cost is entered.


@dataclasses.dataclass
class _Charge:
    entries: Entries
    change: Tensor
    peak: float
    together: Sequence[int] = ()
    less: Tensor | None = None
    cost: float = 0.0

    def weigh(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            with unobserved():
                self.cost += squared_effect(gradient, self.change, self.together, self.less)

    def unweighed(self) -> float:
        change = self.change.float() if self.less is None else self.change - self.less
        return (norm(change) / self.peak) ** 2 / change.numel() if self.peak else 0.0


class Charges:
    """The roundings of one float32 run, each waiting for its gradient."""

    def __init__(self, generator: torch.Generator) -> None:
        # A zero that is added to values to tie them into one graph. Gradients are taken with
        # respect to it, so that none is computed or kept for a weight.
        self.anchor = torch.zeros((), device="cpu", dtype=torch.float32, requires_grad=True)
        self._generator = generator
        self._charges: list[_Charge] = []
        self._choices: list[tuple[Tensor, float]] = []

    def add(
        self,
        value: Tensor,
        change: Tensor,
        peak: float,
        entries: Entries,
        together: Sequence[int] = (),
        less: Tensor | None = None,
    ) -> None:
        """Charge for adding `change - less` to `value`."""
        entries = [(mask, sign) for mask, sign in entries if not mask & ALWAYS]
        if entries:
            self._charges.append(_Charge(entries, change, peak, together, less))
            if value.requires_grad:
                value.register_hook(self._charges[-1].weigh)

    def add_choice(self, value: Tensor, change: Tensor, flipped: float) -> None:
        """Note that `change` to `value` flips this share of some discrete results."""
        if value.requires_grad and (size := norm(change.float())):
            self._choices.append((value.clone(), math.sqrt(flipped) / size))

    def settle(self, outputs: Sequence[Tensor], metric: Metric, probes: int, into: Ledger) -> None:
        """Run backward, and enter the costs."""

        def for_outputs() -> list[Tensor]:
            return metric.directions(outputs, self._generator)

        def for_choices() -> list[Tensor]:
            return [normal_like(value, self._generator) * scale for value, scale in self._choices]

        if not self._weigh(outputs, for_outputs, probes):
            for charge in self._charges:  # Without gradients, all values count alike.
                charge.cost = charge.unweighed()
        self._enter(into.costs)
        if self._weigh([value for value, _ in self._choices], for_choices, 1):
            self._enter(into.flips)

    def _weigh(
        self, roots: Sequence[Tensor], draw: Callable[[], list[Tensor]], probes: int
    ) -> bool:
        reached = [index for index, root in enumerate(roots) if root.requires_grad]
        for _ in range(probes if reached else 0):
            with unobserved():
                directions = [direction.div_(math.sqrt(probes)) for direction in draw()]
            try:
                torch.autograd.grad(
                    [roots[index] for index in reached],
                    self.anchor,
                    [directions[index] for index in reached],
                    retain_graph=True,
                    allow_unused=True,
                )
            except torch.OutOfMemoryError:
                raise
            except Exception:  # A model for inference need not have a backward.
                return False
            del directions  # They may be as large as the logits.
        return any(charge.cost for charge in self._charges)

    def _enter(self, costs: dict[int, float]) -> None:
        for charge in self._charges:
            for mask, sign in charge.entries:
                costs[mask] += sign * charge.cost
            charge.cost = 0.0
