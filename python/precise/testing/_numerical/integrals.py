"""Sharper comparisons where curvature or a kink keeps the steps too short.

The function's change along a path is the integral of its gradient, however the function curves. So
the backward is run along the path as well, and a long step, on one side or both, costs no accuracy.
The path ends where the gradient stops being like the one at the point, which is what is checked.

These rows can only make a pass. Where they disagree they are dropped.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._comparisons import MANY, Comparisons
from .evidence import Evidence
from .ladder import LEVELS
from .lines import Line

# On each side, from a 4,096th of the ladder's top step to all of it.
_POINTS, _RANGE = 48, 2**12
# How many times the slope at the point the slopes along the path may be.
_GROWTH = 4


@dataclass(frozen=True)
class _Side:
    """Running totals from the point to each possible end of the path on one side."""

    change: Tensor
    integral: Tensor
    # The error of the integral, by comparison with a rule of half as many points.
    quadrature: Tensor
    # What the end's value may be off by: from the dtype, and as seen on the way there.
    rounding: Tensor
    scatter: Tensor


def sharpen(evidence: Evidence, limit: float) -> None:
    """Try the sharpest rows again, if they fall short and the calls up to `limit` allow."""
    for _, line, weights in evidence.candidates:
        if evidence.is_resolved() or evidence.has_mismatch():
            return
        if evidence.subject.calls + 2 * _POINTS > limit:
            return
        row = _compare(evidence, line, weights)
        if row is not None and row.excess() <= 1:
            evidence.parts.append(row)


def _compare(evidence: Evidence, line: Line, weights: Tensor) -> Comparisons | None:
    up, down = (_walk(evidence, line, weights, side) for side in (1, -1))
    integral = up.integral[:, None] - down.integral
    noise = torch.maximum(
        up.rounding[:, None] + down.rounding, torch.maximum(up.scatter[:, None], down.scatter)
    )
    bound = noise + up.quadrature[:, None] + down.quadrature + evidence.allowance(integral, 0.0)
    # The ends are chosen without a look at how well they agree.
    merits = (integral.abs() / bound).flatten()
    best = merits.argmax()[None]
    if not merits[best] > 1:
        return None
    outputs = weights.nonzero()[:, 0]
    many = outputs.new_tensor([MANY])
    return Comparisons(
        line.elements if len(line.elements) == 1 else many,
        outputs if len(outputs) == 1 else many,
        integral.flatten()[best],
        (up.change[:, None] - down.change).flatten()[best],
        bound.flatten()[best],
    )


def _walk(evidence: Evidence, line: Line, weights: Tensor, side: int) -> _Side:
    variable, precision, used = evidence.variable, evidence.precision, weights != 0
    sizes, centre = weights[used].abs(), evidence.subject.values[used]
    top = float(line.nominal_steps[LEVELS - 1])
    bottom = max(float(line.nominal_steps[0]), top / _RANGE)
    steps = torch.logspace(
        math.log10(bottom), math.log10(top), _POINTS, dtype=torch.float64, device="cpu"
    )

    def trapezoid(start: tuple[Tensor, Tensor], end: tuple[Tensor, Tensor]) -> float:
        return float((end[0] - start[0]) @ (end[1] + start[1]) / 2)

    # Each point is its elements' values and their gradient.
    recent = [(variable.values[line.elements], variable.gradient(weights)[line.elements])]
    slope = float(recent[0][1] @ line.direction)
    changes = [0.0]
    rows = [(0.0, 0.0, 0.0, float(precision.ulp(centre) @ sizes) / 2, 0.0)]
    for point, evaluation in line.walk(side * steps):
        if evaluation is None:
            break
        gradient, values = variable.gradient(weights, evaluation), evaluation.values()[used]
        ratio = float(gradient[line.elements] @ line.direction) / slope
        # A jump at once would mean that the path says nothing of the point itself.
        is_jump = len(changes) == 1 and abs(ratio - 1) > precision.target
        if is_jump or not 0 < ratio <= _GROWTH or not values.isfinite().all():
            break
        recent.append((point, gradient[line.elements]))
        changes.append(float((values - centre) @ weights[used]))
        if len(recent) == 3:
            (a, b, c), (at_a, at_b, at_c) = recent, changes[-3:]
            first, both = trapezoid(a, b), trapezoid(a, b) + trapezoid(b, c)
            off = abs(at_b - at_a - (at_c - at_a) * first / both) if both else math.inf
            _, integral, quadrature, _, scatter = rows[-1]
            quadrature += abs(both - trapezoid(a, c)) / 2
            rounding = float(precision.ulp(values) @ sizes) / 2
            rows.append((at_c, integral + both, quadrature, rounding, max(scatter, 1.5 * off)))
            del recent[:2]
    return _Side(*steps.new_tensor(rows).unbind(1))
