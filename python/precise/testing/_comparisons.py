"""A table of comparisons between the backward and an oracle, and what it shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

# In `element` or `output`: the row is a weighted sum over many of them.
MANY = -1


@dataclass
class Comparisons:
    """One row per derivative. A row that was set aside has an infinite bound."""

    element: Tensor
    output: Tensor
    analytic: Tensor
    expected: Tensor
    bound: Tensor
    # What `analytic` would be with a mistake undone, by the mistake's description.
    undone: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def cat(cls, parts: Sequence["Comparisons"]) -> "Comparisons":
        columns = zip(
            *((p.element, p.output, p.analytic, p.expected, p.bound) for p in parts), strict=True
        )
        element, output, analytic, expected, bound = map(torch.cat, columns)
        undone = {
            name: torch.cat([p.undone.get(name, p.analytic * math.nan) for p in parts])
            for part in parts
            for name in part.undone
        }
        return cls(element, output, analytic, expected, bound, undone)

    def excess(self) -> Tensor:
        """Each difference in units of its bound: above 1 is a mismatch."""
        differs = self.analytic != self.expected
        difference = (self.analytic - self.expected).abs().nan_to_num(math.inf, math.inf)
        return (difference / self.bound).where(self.bound.isfinite() & differs, 0.0)

    def resolutions(self) -> Tensor:
        """The relative error that each row rules out.

        The true derivative is within `margin` of the backward's, so it is at least
        `|analytic| - margin` in size. Scaling the backward by more than this breaks the bound.
        """
        margin = self.bound + (self.analytic - self.expected).abs()
        size = self.analytic.abs() - margin
        return (margin / size).where(size > 0, math.inf)

    def resolution(self) -> float:
        return float(self.resolutions().min())

    def count(self, rows: Tensor) -> int:
        """The number of single elements among some rows."""
        return len(self.element[rows & (self.element != MANY)].unique())

    def pattern(self, shape: Sequence[int]) -> str | None:
        """The kind of mistake that explains every mismatch, if there is one."""
        usable = self.bound.isfinite()
        analytic, expected, bound = self.analytic[usable], self.expected[usable], self.bound[usable]
        if not analytic.isfinite().all():
            return "non-finite"
        if not analytic.any():
            return "all zero"

        def explains(repaired: Tensor) -> bool:
            # A few rows may be wrong for reasons of their own: nobody has reviewed them.
            known = ~repaired.isnan()
            before = int(((analytic - expected).abs() > bound)[known].sum())
            return 50 * int(((repaired - expected).abs() > bound)[known].sum()) < before

        if explains(-analytic):
            return "flipped sign"
        for name, repaired in self.undone.items():
            if explains(repaired[usable]):
                return name
        if self._only_in_tail(math.prod(shape)):
            return "only the tail"
        if len(shape) > 1 and self._only_in_tail(shape[-1]):
            return "only the tail of each row"
        clear = expected.abs() > 2 * bound
        if clear.sum() > 1:
            weight = (expected / bound)[clear] ** 2
            factor = float((analytic / expected)[clear] @ weight / weight.sum())
            # Dividing by a small factor magnifies the backward's rounding no more than its value.
            if factor != 0 and explains(analytic / factor):
                return f"constant factor {factor:.3g}"
        return None

    def _only_in_tail(self, length: int) -> bool:
        single = self.element != MANY
        position = self.element % length
        wrong = position[single & (self.excess() > 1)]
        right = position[single & (self.resolutions() < 1) & (self.excess() <= 1)]
        right = right[~torch.isin(right, wrong)]
        if not len(wrong) or not len(right):
            return False
        # An element in the tail can be right by luck, such as a zero for a zero.
        start = int(wrong.min())
        return 2 * start >= length and 4 * int((right > start).sum()) <= len(wrong)


def rearrangements(
    gradients: dict[str, Tensor], name: str, shapes: dict[str, torch.Size]
) -> dict[str, Tensor]:
    """`gradients[name]`, which is `[..., elements]`, with each common mix-up undone."""
    own, shape = gradients[name], shapes[name]
    undone = {
        f"swapped with the gradient of {other}": gradient
        for other, gradient in gradients.items()
        if other != name and shapes[other] == shape
    }
    if len(shape) > 1 and min(shape[-2:]) > 1:
        undone["transposed"] = own.reshape(-1, shape[-1], shape[-2]).mT.reshape(own.shape)
    return undone
