"""From one tensor's evidence to its check."""

import math

from .._check import Check, Verdict, unresolved
from .._comparisons import Comparisons
from . import stairs
from .evidence import Evidence
from .review import Review


def conclude(evidence: Evidence, reviews: int) -> Check:
    """Review up to `reviews` disagreements, and give the verdict."""
    variable, target = evidence.variable, evidence.precision.target
    nothing = evidence.weights.new_zeros(1)
    empty = Comparisons(nothing.long(), nothing.long(), nothing, nothing, nothing + math.inf)
    table = Comparisons.cat(evidence.parts or [empty])
    if _may_be_flat(evidence, table):
        table.bound.masked_fill_(table.excess() > 1, math.inf)
    elif evidence.has_mismatch() and evidence.is_only_noise:
        table.bound += table.analytic.abs()  # The backward says zero, as nearly as it can.
        if evidence.tally["quiet"] == evidence.tally["moved"]:  # And so does the function.
            table.bound += table.expected.abs()
    review = Review(evidence, table, reviews)

    resolution = table.resolution()
    sharp = table.resolutions() <= target
    lost = evidence.rough_elements - set(table.element[sharp].tolist())
    verdict: Verdict = "inconclusive"
    if review.mismatch is not None:
        verdict, reason = "fail", "the backward differs from finite differences"
        if not evidence.connected:
            reason = "it moves the result but gets no gradient"
        elif not math.isfinite(review.mismatch.analytic):
            reason = "the gradient is non-finite where the function is smooth"
    elif review.unheard:
        reason = f"{review.unheard} values disagree, but the function is too irregular to be sure"
    elif stairs.follows_the_trend(evidence):
        reason = (
            "the function is a staircase, and the backward gives its trend and not its slope. "
            "If that is meant, as in a straight-through estimator, give a reference"
        )
    elif 2 * len(lost) > len(evidence.probed) and not _cancels(evidence):
        reason = "most points lie at a kink, a jump or an edge of the domain"
    elif resolution <= target:
        verdict, reason = "pass", ""
    elif _vanishes(evidence):
        verdict, reason, resolution = "pass", "the gradient is zero, as it should be", 0.0
    else:
        reason = unresolved(resolution, target)

    shown = [table.analytic, table.expected, table.bound]
    if evidence.jacobian_levels is not None:
        shape = (evidence.subject.size, *variable.shape)
        shown = [column[: len(evidence.jacobian_levels)].view(shape) for column in shown]
    return Check(
        name=variable.name,
        verdict=verdict,
        method="probes" if evidence.jacobian_levels is None else "jacobian",
        reason=reason,
        resolution=resolution,
        target=target,
        elements=variable.size,
        checked=len(evidence.probed),
        resolved=table.count(sharp),
        set_aside=len(evidence.rough_elements) + evidence.rough_outputs,
        analytic=shown[0],
        expected=shown[1],
        bound=shown[2],
        mismatch=review.mismatch,
    )


def _may_be_flat(evidence: Evidence, table: Comparisons) -> bool:
    """Whether a backward of zeros may be right, and the slopes seen be treads too narrow to see."""
    suspects = table.element[table.excess() > 1]
    if not len(suspects) or not evidence.connected or evidence.gradient.any():
        return False
    if stairs.looks_stepped(evidence):
        return True
    element = max(int(suspects.max()), 0)
    return evidence.precision.is_16_bit and stairs.has_own_stairs(evidence, element)


def _vanishes(evidence: Evidence) -> bool:
    """Whether there is evidence that the true gradient is zero, and the backward says so."""
    if _cancels(evidence):
        return True
    if evidence.gradient[evidence.regular].any():
        return False
    if 2 * evidence.tally["still"] >= evidence.tally["moved"]:
        return True
    if evidence.precision.is_16_bit or not stairs.looks_stepped(evidence):
        return False
    largest = evidence.variable.values.nan_to_num(0, 0, 0).abs().argmax()
    return stairs.has_own_stairs(evidence, int(largest))


def _cancels(evidence: Evidence) -> bool:
    """Whether neither the function nor its backward shows more than rounding."""
    return 2 * evidence.tally["quiet"] >= evidence.tally["moved"] and evidence.is_only_noise
