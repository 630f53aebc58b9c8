"""Lines through the inputs, and the function's values along them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._precision import binade, typical
from .._subject import Evaluation, Subject
from .ladder import LEVELS, SAMPLES, ladder

# Gauss-Legendre quadrature of order 8 on [-1, 1]; the weights sum to 1.
_NODES = (0.1834346424956498, 0.5255324099163290, 0.7966664774136267, 0.9602898564975363)
_WEIGHTS = (0.1813418916891810, 0.1568533229389437, 0.1111905172266872, 0.0506142681451881)
REVIEW_CALLS = 2 * len(_NODES)
# Points are built together up to this many elements.
_BATCH = 2**16


class Variable:
    """A tensor that requires grad, or several of one dtype and device, end to end.

    `name` and `shape` are those of the first.
    """

    def __init__(self, subject: Subject, slots: Sequence[int]) -> None:
        self.subject, self.slots = subject, list(slots)
        self.tensors = [subject.leaves[slot].detach() for slot in slots]
        self.name, self.shape = subject.call.names[slots[0]], self.tensors[0].shape
        self.precision = subject.precision(slots[0])
        self.sizes = [tensor.numel() for tensor in self.tensors]
        self.stored = torch.cat([tensor.cpu().reshape(-1) for tensor in self.tensors])
        self.values = self.stored.double()
        self.size = len(self.values)
        scales = self.values.new_tensor([typical(v, 1.0) for v in self.values.split(self.sizes)])
        self._ends = torch.tensor(self.sizes, device="cpu").cumsum(0)
        # The typical size of each tensor's elements, and of all.
        self._scales, self._typical = scales, float(scales.median())
        # Small inputs often feed a function that varies on a scale of 1.
        self._reach = max(self._typical, min(1.0, 64 * self._typical))

    def _owners(self, elements: Tensor) -> Tensor:
        return torch.bucketize(elements, self._ends, right=True)

    def by_tensor(self, elements: Tensor, terms: Tensor) -> Tensor:
        """The sum of `terms`, one for each of `elements`, over each tensor."""
        return torch.zeros_like(self._scales).index_add_(0, self._owners(elements), terms)

    def axis(self, element: int) -> "Line":
        """A line that moves one element."""
        elements = torch.tensor([element], device="cpu")
        magnitude = self.values[elements].abs()
        smallest = binade(magnitude.clamp_min(self._typical / 16)) * self.precision.smallest_step
        smallest = smallest.clamp_min(self.precision.subnormal)
        steps = ladder(smallest, 4 * magnitude.clamp_min(self._reach), magnitude, self.precision)
        return Line(self, elements, self.values.new_ones(1), steps[:, 0])

    def direction(self, signs: Tensor, *, relative: bool) -> "Line":
        """A line that moves many elements: all about equally, or each by its own size."""
        elements = (signs * self.values.isfinite()).nonzero()[:, 0]
        magnitudes = self.values[elements].abs()
        if not relative:
            magnitudes = torch.maximum(magnitudes, self._scales[self._owners(elements)])
        # Powers of two times whole numbers of ulps, so that nearly every point is representable.
        steps, eps = (
            self._ladder(4 * (1 if relative else self._reach / self._typical)),
            self.precision.eps,
        )
        return Line(
            self, elements, signs[elements] * binade(magnitudes), (steps / eps).round() * eps
        )

    def whole(self, moving: Tensor, *, scale: bool, shift: bool) -> "Line":
        """A line that scales the elements, shifts them by their typical size, or both."""
        elements = moving.nonzero()[:, 0]
        direction = scale * self.values[elements] + shift * self._scales[self._owners(elements)]
        # It stops short of scaling by zero.
        steps = self._ladder(0.75 if scale else 4)
        return Line(
            self, elements[direction != 0], direction[direction != 0], steps, moves_whole=True
        )

    def _ladder(self, largest: float) -> Tensor:
        one = self.values.new_ones(1)
        return ladder(one * self.precision.smallest_step, one * largest, 2 * one, self.precision)[
            :, 0
        ]

    def evaluate(self, points: Tensor) -> Iterator[Evaluation | None]:
        """The function at each row of `points`; None outside its domain."""
        parts = points.to(self.tensors[0].device).split(self.sizes, dim=1)
        columns = [p.view(-1, *t.shape).unbind() for p, t in zip(parts, self.tensors, strict=True)]
        for tensors in zip(*columns, strict=True):
            yield self.subject.at(dict(zip(self.slots, tensors, strict=True)))

    def gradient(self, weights: Tensor, evaluation: Evaluation | None = None) -> Tensor:
        """The backward's answer. As in training, float16 gets a loss scale if it needs one."""

        def scaled(scale: float) -> Tensor:
            found = self.subject.backward(weights * scale, self.slots, evaluation)
            pairs = zip(found, self.sizes, strict=True)
            return torch.cat([weights.new_zeros(n) if g is None else g for g, n in pairs]) / scale

        gradient = scaled(1.0)
        if self.precision.largest == torch.finfo(torch.float16).max:
            if not gradient.isfinite().all():
                return scaled(2.0**-10).where(~gradient.isfinite(), gradient)
            if gradient.abs().max() < 2.0**-10:
                larger = scaled(2.0**10)
                return larger.where(larger.isfinite(), gradient)
        return gradient


@dataclass(frozen=True)
class Line:
    """The points `x[elements] + t * direction`, rounded to the input's dtype."""

    variable: Variable
    elements: Tensor
    direction: Tensor
    nominal_steps: Tensor
    moves_whole: bool = False

    @cached_property
    def _origin(self) -> Tensor:
        return self.variable.values[self.elements]

    def _ends(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The elements' values at `t` and `-t`.

        Floats are sparser away from zero, so rounding that side first keeps the two symmetric.
        """
        dtype, size = self.variable.stored.dtype, self._origin.abs()
        distance = (size + t * self.direction.abs()).to(dtype).double() - size
        shift = distance * self.direction.sign()
        return (self._origin + shift).to(dtype), (self._origin - shift).to(dtype)

    @cached_property
    def steps(self) -> Tensor:
        """What to divide by: for one element, the steps that were really representable."""
        if len(self.elements) != 1:
            return self.nominal_steps
        plus, minus = self._ends(self.nominal_steps[:, None])
        steps = ((plus.double() - minus.double()) / (2 * self.direction))[:, 0]
        return steps.where(steps.isfinite() & (steps > 0), self.nominal_steps)

    def tangent(self, level: int) -> Tensor:
        """How far each element really moved at a level, per unit of `steps`."""
        plus, minus = self._ends(self.nominal_steps[level])
        return ((plus.double() - minus.double()) / (2 * self.steps[level])).nan_to_num(0, 0, 0)

    def _around(self, steps: Tensor) -> Iterator[tuple[Tensor, Evaluation | None]]:
        """The elements and the function at `+steps[0]`, `-steps[0]`, `+steps[1]` and so on."""
        for batch in steps[:, None].split(max(1, _BATCH // self.variable.size)):
            moved = torch.stack(self._ends(batch), 1).flatten(0, 1)
            yield from zip(moved, self._at(moved), strict=True)

    def _at(self, moved: Tensor) -> Iterator[Evaluation | None]:
        points = self.variable.stored.repeat(len(moved), 1)
        points[:, self.elements] = moved
        return self.variable.evaluate(points)

    def walk(self, steps: Tensor) -> Iterator[tuple[Tensor, Evaluation | None]]:
        """The elements and the function at each step, of either sign, that reaches a new point."""
        dtype, last = self.variable.stored.dtype, self._origin
        for step in steps:
            point = (self._origin + step * self.direction).to(dtype)
            if not torch.equal(point.double(), last):
                last = point.double()
                yield last, next(self._at(point[None]))

    def sample(self) -> Tensor:
        """The outputs at every step, `[SAMPLES, outputs]`; NaN outside the domain."""
        subject = self.variable.subject
        wide = any(output.dtype == torch.float64 for output in subject.base.outputs)
        dtype = torch.float64 if wide else torch.float32  # Exact either way.
        samples = torch.full((SAMPLES, subject.size), math.nan, dtype=dtype, device="cpu")
        for row, (_, evaluation) in zip(samples, self._around(self.nominal_steps), strict=True):
            if evaluation is not None:
                evaluation.write(row)
        return samples

    def one_sided(self, samples: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """One-sided slopes of `weights . outputs`, and their error from rounding: `[LEVELS, 2]`."""
        used = weights.nonzero()[:, 0]
        centre, weights = self.variable.subject.values[used], weights[used]
        slopes, errors = weights.new_zeros(2, 2 * LEVELS)
        for row in range(2 * LEVELS):
            values, step = samples[row, used].double(), self.steps[row // 2] * (-1) ** row
            rounding = self.variable.precision.ulp(torch.maximum(values.abs(), centre.abs()))
            slopes[row] = (values - centre) @ weights / step
            errors[row] = rounding @ weights.abs() / step.abs()
        return slopes.view(-1, 2), errors.view(-1, 2)

    def review(self, level: int, weights: Tensor, analytic: float) -> tuple[float, float, float]:
        """A second opinion on one mismatch, from fresh points inside the step.

        A central difference is exactly the mean of the derivative over its step. So if the
        backward's own mean matches it, the mismatch came from something too narrow for the ladder
        to see, or from the backward's rounding at that one point.

        Returns that mean, its uncertainty, and the noise of the difference as seen from here.
        """
        tangent, used = self.tangent(level), weights != 0
        centre = self.variable.subject.values[used]
        steps = tangent.new_tensor(_NODES) * self.nominal_steps[level]
        rows = [(0.0, 0.0, analytic)]
        for point, evaluation in self._around(steps):
            if evaluation is None:
                return math.nan, math.inf, math.inf
            shift = point.double() - self._origin
            t = shift @ tangent / (tangent @ tangent) / self.steps[level]
            change = (evaluation.values()[used] - centre) @ weights[used]
            slope = self.variable.gradient(weights, evaluation)[self.elements] @ tangent
            rows.append((float(t), float(change), float(slope)))
        table = tangent.new_tensor(rows)
        if not table.isfinite().all():
            return math.nan, math.inf, math.inf
        mean = float(table[1:, 2].view(-1, 2).sum(1) @ table.new_tensor(_WEIGHTS))
        parabola = torch.linalg.vander(table[:, 0], N=3)
        residual = table[:, 1:] - parabola @ (torch.linalg.pinv(parabola) @ table[:, 1:])
        forward, backward = residual.abs().amax(0).tolist()
        return mean, backward, 3 * forward / float(self.steps[level])
