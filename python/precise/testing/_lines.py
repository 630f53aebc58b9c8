"""Lines through one input, and the function's values along them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ._differences import SAMPLES, ladder
from ._precision import binade, typical
from ._subject import Evaluation, Subject, widen

# Gauss-Legendre quadrature of order 8 on [-1, 1]; the weights sum to 1.
_NODES = (0.1834346424956498, 0.5255324099163290, 0.7966664774136267, 0.9602898564975363)
_WEIGHTS = (0.1813418916891810, 0.1568533229389437, 0.1111905172266872, 0.0506142681451881)
REVIEW_CALLS = 2 * len(_NODES)
# Points are built together up to this many elements.
_BATCH = 2**16


class Variable:
    """One tensor that requires grad."""

    def __init__(self, subject: Subject, slot: int) -> None:
        self.subject = subject
        self.slot = slot
        self.precision = subject.precision(slot)
        self.stored = subject.call.tensors[slot].detach().cpu().reshape(-1)
        self.values = self.stored.double()
        self.size = len(self.values)
        self._typical = typical(self.values, default=1.0)
        # Small inputs often feed a function that varies on a scale of 1.
        self._reach = max(self._typical, min(1.0, 64 * self._typical))

    def steps(self, elements: Tensor) -> Tensor:
        """The ladder of each element, were it to move alone."""
        magnitude = self.values[elements].abs()
        smallest = binade(magnitude.clamp_min(self._typical / 16)) * self.precision.smallest_step
        smallest = smallest.clamp_min(self.precision.subnormal)
        return ladder(smallest, 4 * magnitude.clamp_min(self._reach), magnitude, self.precision)

    def axis(self, element: int) -> "Line":
        elements = torch.tensor([element], device="cpu")
        return Line(self, elements, self.values.new_ones(1), self.steps(elements)[:, 0])

    def direction(self, signs: Tensor, *, relative: bool) -> "Line":
        """A line that moves many elements: all about equally, or each by its own size."""
        elements = (signs * self.values.isfinite()).nonzero()[:, 0]
        floor = 0.0 if relative else self._typical
        # Powers of two times whole numbers of ulps, so that nearly every point is representable.
        direction = signs[elements] * binade(self.values[elements].abs().clamp_min(floor))
        one, eps = self.values.new_ones(1), self.precision.eps
        largest = 4 * one * (1.0 if relative else self._reach / self._typical)
        steps = ladder(one * self.precision.smallest_step, largest, 2 * one, self.precision)
        return Line(self, elements, direction, (steps[:, 0] / eps).round() * eps)

    def gradient(self, weights: Tensor, evaluation: Evaluation | None = None) -> Tensor:
        """The backward's answer. As in training, float16 gets a loss scale if it needs one."""

        def scaled(scale: float) -> Tensor:
            (found,) = (evaluation or self.subject.base).backward(weights * scale, [self.slot])
            return torch.zeros_like(self.values) if found is None else found / scale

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

    def _evaluate(self, steps: Tensor) -> Iterator[Evaluation | None]:
        """The function at `+steps[0]`, `-steps[0]`, `+steps[1]` and so on."""
        variable = self.variable
        like = variable.subject.call.tensors[variable.slot]
        for batch in steps[:, None].split(max(1, _BATCH // variable.size)):
            points = variable.stored.repeat(2 * len(batch), 1)
            points[:, self.elements] = torch.stack(self._ends(batch), 1).flatten(0, 1)
            for point in points.to(like.device).view(-1, *like.shape).unbind():
                yield variable.subject.at(variable.slot, point)

    def sample(self) -> Tensor:
        """The outputs at every step, `[SAMPLES, outputs]`; NaN outside the domain."""
        subject = self.variable.subject
        wide = any(output.dtype == torch.float64 for output in subject.base.outputs)
        dtype = torch.float64 if wide else torch.float32  # Exact either way.
        samples = torch.full((SAMPLES, subject.size), math.nan, dtype=dtype, device="cpu")
        for row, evaluation in zip(samples, self._evaluate(self.nominal_steps), strict=True):
            if evaluation is not None:
                evaluation.write(row)
        return samples

    def one_sided(self, samples: Tensor, level: int, weights: Tensor) -> tuple[Tensor, Tensor]:
        """One-sided slopes of `weights . outputs` below a level, and their error from rounding."""
        used = weights.nonzero()[:, 0]
        centre, weights = self.variable.subject.values[used], weights[used]
        slopes, errors = weights.new_zeros(2, 2 * level)
        for row in range(2 * level):
            values, step = samples[row, used].double(), self.steps[row // 2] * (-1) ** row
            rounding = self.variable.precision.ulp(torch.maximum(values.abs(), centre.abs()))
            slopes[row] = (values - centre) @ weights / step
            errors[row] = rounding @ weights.abs() / step.abs()
        return slopes, errors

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
        for evaluation in self._evaluate(steps):
            if evaluation is None:
                return math.nan, math.inf, math.inf
            shift = widen(evaluation.leaves[self.variable.slot])[self.elements] - self._origin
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
