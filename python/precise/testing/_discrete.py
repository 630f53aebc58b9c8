"""Comparing an integer or boolean output, such as an index or a mask, with the reference's.

Such an output has no rounding error to allow for: near a tie, another order of rounding changes it
altogether. So it may be anything that the reference gives for inputs a few roundings away.
"""

import math

import torch
from torch import Tensor

from ._check import Check, Mismatch, Verdict
from ._precision import Precision
from ._subject import Subject, unravel, widen

_TRIALS = 32


def compare_exactly(
    position: int,
    got: Tensor,
    rounded: Tensor,
    exact: Subject,
    precision: Precision,
    generator: torch.Generator,
) -> Check:
    """`got` is `fn`'s output at `position`, and `rounded` the reference's at the same dtype."""
    name, shape = f"outputs[{position}]", got.shape
    got, expected, rounded = (y.cpu().reshape(-1) for y in (got, exact.others[position], rounded))
    differs = got != expected
    wrong = differs & (got != rounded)
    if len(suspects := wrong.nonzero()[:, 0]):
        trials = [_nearby(exact, position, precision, generator) for _ in range(_TRIALS)]
        seen = torch.stack([expected[suspects], *(y[suspects] for y in trials if y is not None)])
        early, late = seen.tensor_split(2)
        # If new values still come at the end, the one in question may be among those not yet seen.
        is_settled = (late[:, None] == early).any(1).all(0)
        wrong[suspects] = is_settled & (seen != got[suspects]).all(0)

    analytic, wanted, aside = widen(got), widen(expected), differs & ~wrong
    verdict: Verdict = "pass"
    reason, mismatch = "equal to the reference's", None
    if wrong.any():
        row = int(wrong.nonzero()[0, 0])
        values = float(analytic[row]), float(wanted[row])
        mismatch = Mismatch(name, unravel(row, shape), None, *values, 0.0, None)
        verdict, reason = "fail", "the value differs from the reference's"
    elif aside.any():
        reason += ", but for ties"
        if 2 * int(aside.sum()) > len(got):
            verdict, reason = "inconclusive", "most elements differ, but rounding decides them"
    return Check(
        name=name,
        verdict=verdict,
        method="reference",
        reason=reason,
        resolution=0.0,
        target=precision.target,
        elements=len(got),
        checked=len(got),
        resolved=int((~differs).sum()),
        set_aside=int(aside.sum()),
        analytic=analytic.view(shape),
        expected=wanted.view(shape),
        bound=torch.zeros_like(analytic).masked_fill(aside, math.inf).view(shape),
        mismatch=mismatch,
    )


def _nearby(
    exact: Subject, position: int, precision: Precision, generator: torch.Generator
) -> Tensor | None:
    """The reference's output, flat, for inputs that have each moved by a few roundings."""
    points = {}
    for slot in exact.slots:
        leaf = exact.leaves[slot].detach()
        noise = torch.rand(leaf.shape, generator=generator, dtype=leaf.dtype, device="cpu")
        points[slot] = leaf * (1 + precision.slack * (2 * noise.to(leaf.device) - 1))
    moved = exact.moved_to(points)
    output = None if moved is None else moved.others.get(position)
    if output is None or output.shape != exact.others[position].shape:
        return None
    return output.cpu().reshape(-1)
