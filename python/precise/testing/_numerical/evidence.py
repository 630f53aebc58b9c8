"""All that has been measured of one variable. The stages add to it, and the verdict reads it."""

import functools
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from .._comparisons import Comparisons
from .._precision import RESCALINGS
from .ladder import Estimator, Slopes
from .lines import Line, Variable

# Outputs per pass of the estimator, which holds a few hundred numbers for each.
CHUNK = 4096
_CANDIDATES = 3


@dataclass(frozen=True)
class Source:
    """How one row was measured, which is enough to measure it again."""

    line: Line
    level: int
    weights: Tensor
    one_sided: tuple[Tensor, Tensor]


class Evidence:
    """A table of comparisons that grows, and what was noticed on the way.

    Attributes:
        weights: The random `grad_output` that `gradient` is the backward's answer to.
        connected: Whether the graph reaches the variable at all.
        regular: The elements that can move together: finite, with a finite gradient, at no kink.
        sources: For the rows that disagree, by their number in the table.
        candidates: The sharpest rows, as `(merit, line, weights)`.
        jacobian_levels: The level of each entry, if the table starts with the whole Jacobian.
        tally: How many slopes were `moved`, and how many of those were of each kind in `Slopes`.
        narrow: Whether the function is known to use 16-bit arithmetic inside a wider dtype.
    """

    def __init__(self, variable: Variable, weights: Tensor) -> None:
        self.variable, self.subject, self.precision = variable, variable.subject, variable.precision
        self.weights = weights
        self.connected = any(g is not None for g in self.subject.backward(weights, variable.slots))
        self.gradient = variable.gradient(weights)
        self.regular = self.gradient.isfinite() & variable.values.isfinite()

        self.parts: list[Comparisons] = []
        self.sources: dict[int, Source] = {}
        self.candidates: list[tuple[float, Line, Tensor]] = []
        self.jacobian_levels: Tensor | None = None
        self.probed: set[int] = set()
        self.rough_elements: set[int] = set()
        self.rough_outputs = 0
        self.tally: Counter[str] = Counter()
        self.narrow = False

    def one_hot(self, output: int) -> Tensor:
        weights = torch.zeros_like(self.weights)
        weights[output] = self.weights[output]
        return weights

    def allowance(self, expected: Tensor, neighbours: Tensor | float) -> Tensor:
        """The backward's own rounding: of the value, and of the terms that cancel in it."""
        precision = self.precision
        cancelled = max(precision.eps, precision.slack / 8) * neighbours
        return precision.slack * expected.abs() + cancelled + precision.subnormal

    def may_be_non_finite(self, slope: Tensor) -> Tensor:
        """Whether a right backward could overflow, or meet zero times an infinite output."""
        return (slope > self.precision.largest / 4) | self.subject.has_infinities

    def estimator(self, outputs: Tensor, samples: Tensor, steps: Tensor) -> Estimator:
        centre = self.subject.values[outputs]
        estimator = Estimator(centre, samples.double(), steps, self.precision, self.narrow)
        self.narrow = estimator.narrow
        return estimator

    def count(self, slopes: Slopes) -> None:
        self.tally["moved"] += len(slopes.slope)
        for name in ("stepped", "still", "quiet"):
            self.tally[name] += int(getattr(slopes, name).sum())

    def count_trends(self, coarse: Tensor) -> None:
        """Note which slopes of single elements were only the trend of a coarse staircase."""
        self.tally["single"] += len(coarse)
        self.tally["trend"] += int(coarse.sum())

    def propose(self, merit: float, line: Line, weights: Tensor) -> None:
        if merit > 0:
            self.candidates.append((merit, line, weights))
            self.candidates.sort(key=lambda candidate: -candidate[0])
            del self.candidates[_CANDIDATES:]

    def is_resolved(self) -> bool:
        return any(part.resolution() <= self.precision.target for part in self.parts)

    def has_mismatch(self) -> bool:
        return any(part.excess().max() > 1 for part in self.parts)

    @functools.cached_property
    def ignores_grad_output(self) -> bool:
        other = self.variable.gradient(-self.weights / 2)
        return bool(self.gradient.any()) and torch.equal(other, self.gradient)

    @functools.cached_property
    def is_only_noise(self) -> bool:
        """Whether the gradient is what rounding leaves of terms that cancel.

        Such a remainder does not scale with `grad_output`, and claims no more change in the outputs
        than their own rounding.
        """
        variable = self.variable
        finite = self.gradient.isfinite() & variable.values.isfinite()
        gradient = self.gradient[finite]
        if not gradient.any() or self.ignores_grad_output:
            return False
        claimed = (gradient * variable.values[finite]).norm()
        if claimed > 8 * self.precision.eps * (self.weights * self.subject.values).abs().sum():
            return False
        others = (variable.gradient(c * self.weights)[finite] / c for c in RESCALINGS)
        return any((other - gradient).norm() > gradient.norm() / 4 for other in others)
