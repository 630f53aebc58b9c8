"""Comparing every entry of a small Jacobian."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._comparisons import Comparisons, rearrangements
from .._precision import typical
from .._subject import Subject
from .evidence import CHUNK, Evidence
from .ladder import STILL_LEVEL, Slopes, have_moved, still_bound


def of_backward(subject: Subject, slots: Sequence[int], weights: Tensor) -> dict[str, Tensor]:
    """Each tensor's Jacobian `[outputs, elements]` according to the backward."""
    jacobians = [weights.new_zeros(subject.size, subject.leaves[slot].numel()) for slot in slots]
    for output, row in enumerate(torch.diag(weights)):
        for jacobian, gradient in zip(jacobians, subject.backward(row, slots), strict=True):
            if gradient is not None:
                jacobian[output] = gradient
    return {
        subject.call.names[slot]: jacobian / weights[:, None]
        for slot, jacobian in zip(slots, jacobians, strict=True)
    }


def compare(
    evidence: Evidence, jacobians: dict[str, Tensor], shapes: dict[str, torch.Size]
) -> None:
    """Add a row for every entry of the variable's own Jacobian."""
    variable = evidence.variable
    analytic = jacobians[variable.name]
    expected, bound, levels, rough = _measure(evidence, analytic)

    largest = expected.abs().amax(0)
    neighbours = torch.maximum(largest, expected.abs().amax(1, keepdim=True)) + typical(largest)
    bound += evidence.allowance(expected, neighbours)
    aside = rough.any(0) | ~variable.values.isfinite()
    bound.masked_fill_(
        ~analytic.isfinite() & (aside | evidence.may_be_non_finite(largest)), math.inf
    )
    evidence.rough_elements.update((aside | bound.isinf().all(0)).nonzero()[:, 0].tolist())
    evidence.regular &= ~aside
    evidence.probed.update(range(variable.size))
    evidence.jacobian_levels = levels.flatten()

    merits = (analytic.abs() / bound).nan_to_num(0).flatten()
    for row in merits.topk(min(2, len(merits))).indices.tolist():
        output, element = divmod(row, variable.size)
        evidence.propose(float(merits[row]), variable.axis(element), evidence.one_hot(output))

    undone = rearrangements(jacobians, variable.name, shapes)
    if analytic.shape[0] == analytic.shape[1]:
        undone["transposed Jacobian"] = analytic.T
    rows = torch.arange(analytic.numel(), device="cpu")
    evidence.parts.append(
        Comparisons(
            rows % variable.size,
            rows // variable.size,
            analytic.flatten(),
            expected.flatten(),
            bound.flatten(),
            {name: values.flatten() for name, values in undone.items()},
        )
    )


def _measure(evidence: Evidence, analytic: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each entry's slope, bound and level, and whether it is rough."""
    variable, centre = evidence.variable, evidence.subject.values[:, None]
    expected, bound = torch.zeros_like(analytic), torch.full_like(analytic, math.inf)
    levels = torch.full_like(analytic, STILL_LEVEL, dtype=torch.int64)
    rough = torch.zeros_like(analytic, dtype=torch.bool)
    elements = variable.values.isfinite().nonzero()[:, 0]
    if not len(elements):
        return expected, bound, levels, rough

    lines = [variable.axis(element) for element in elements.tolist()]
    samples = torch.stack([line.sample() for line in lines], dim=2)
    steps = torch.stack([line.steps for line in lines], dim=1)
    bound[:, elements] = still_bound(centre, steps, evidence.precision)
    rows, columns = have_moved(samples, centre).nonzero().unbind(1)
    if not len(rows):
        return expected, bound, levels, rough

    chunks = zip(rows.split(CHUNK), columns.split(CHUNK), strict=True)
    slopes = Slopes.cat(
        [evidence.estimator(r, samples[:, r, c], steps[:, c]).slopes() for r, c in chunks]
    )
    entries = rows, elements[columns]
    evidence.count(slopes)
    evidence.count_trends(slopes.coarse[analytic[entries] != 0])
    # A staircase has two defensible slopes: that of a tread, and the trend.
    tread = slopes.flat & (analytic[entries] == 0) & evidence.connected
    expected[entries] = slopes.slope.masked_fill(tread, 0.0)
    bound[entries] = slopes.bound.masked_fill(tread, 0.0)
    levels[entries], rough[entries] = slopes.level, slopes.rough & ~tread
    return expected, bound, levels, rough
