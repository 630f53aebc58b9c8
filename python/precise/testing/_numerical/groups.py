"""Many tensors, moved together.

A call takes longer the more tensors it has, so to move each on its own takes time that grows as the
square of their number. But a comparison whose margin is small beside one tensor's share of it rules
out an error of scale in that tensor, and float32 has precision enough for hundreds of shares.

A group can only pass. A tensor that it leaves in doubt is checked on its own.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._check import Check
from .._comparisons import Comparisons
from .._subject import Subject
from .evidence import Evidence
from .lines import Variable
from .probes import Prober

# Up to this many tensors, each is checked on its own, which sees single elements more sharply.
_MANY = 16
_SMALLEST_GROUP = 4


def check_together(
    subject: Subject, weights: Tensor, generator: torch.Generator
) -> dict[int, Check]:
    """The checks of the tensors that pass in a group, by slot."""
    slots = [slot for slot in subject.slots if not subject.precision(slot).is_16_bit]
    if len(slots) <= _MANY:
        return {}
    strengths, kinds = {}, dict[object, list[int]]()
    for slot, gradient in zip(slots, subject.backward(weights, slots), strict=True):
        leaf = subject.leaves[slot]
        strengths[slot] = 0.0 if gradient is None else float(gradient.abs().sum())
        if math.isfinite(strengths[slot]) and leaf.isfinite().all():
            kinds.setdefault((leaf.dtype, leaf.device, strengths[slot] == 0), []).append(slot)

    checks: dict[int, Check] = {}
    # Each group, and whether it is part of one in which every kind of line has agreed.
    queue = [(sorted(group, key=strengths.__getitem__), False) for group in kinds.values()]
    while queue:
        group, agreed = queue.pop()
        if len(group) < _SMALLEST_GROUP:
            continue
        prober = _probe(Evidence(Variable(subject, group), weights), generator, fully=not agreed)
        if prober is None:
            queue += [(half, False) for half in _split(group, 2)]
            continue
        table = Comparisons.cat(prober.evidence.parts)
        target, doubtful = prober.evidence.precision.target, {}
        for slot, resolution in zip(group, _resolutions(prober, table), strict=True):
            if resolution <= target:
                checks[slot] = _passed(subject, slot, table, resolution)
            else:
                doubtful[slot] = resolution
        if 2 * len(doubtful) <= len(group):
            queue.append((list(doubtful), True))
        else:  # The margin is in proportion to the group, so this many parts should resolve it.
            shortfall = min(sorted(doubtful.values())[len(doubtful) // 2] / target, 4)
            queue += [(part, True) for part in _split(list(doubtful), math.ceil(1.5 * shortfall))]
    return checks


def _probe(evidence: Evidence, generator: torch.Generator, *, fully: bool) -> Prober | None:
    """None if anything disagrees, or if a line meets too many kinks to say."""
    prober, variable = Prober(evidence, generator), evidence.variable
    ends = torch.tensor(variable.sizes, device="cpu").cumsum(0)
    is_end = torch.zeros_like(evidence.regular)
    is_end[ends - 1] = is_end[ends % variable.size] = True  # Each tensor's last and first elements.
    lines = [
        lambda: prober.direction(aligned=True),
        lambda: prober.direction(aligned=False),
        lambda: prober.direction(aligned=False, only=is_end),
        lambda: prober.whole(scale=True, shift=True),
    ]
    for probe in lines if fully else lines[:1]:
        probe()
        if evidence.has_mismatch() or 2 * evidence.rough_outputs > evidence.subject.size:
            return None
    return None if evidence.narrow or evidence.tally["stepped"] else prober


def _resolutions(prober: Prober, table: Comparisons) -> list[float]:
    """For each tensor, as `Comparisons.resolutions` but with its share for the whole."""
    evidence = prober.evidence
    if not evidence.gradient.any() and not evidence.tally["moved"]:
        return [0.0] * len(evidence.variable.slots)
    margin = (table.bound + (table.analytic - table.expected).abs())[:, None]
    size = torch.stack(prober.shares).abs() - margin
    return (margin / size).where(size > 0, math.inf).amin(0).tolist()


def _split(slots: Sequence[int], parts: int) -> list[list[int]]:
    return [
        list(slots[k * len(slots) // parts : (k + 1) * len(slots) // parts]) for k in range(parts)
    ]


def _passed(subject: Subject, slot: int, table: Comparisons, resolution: float) -> Check:
    return Check(
        name=subject.call.names[slot],
        verdict="pass",
        method="probes",
        reason="" if resolution else "the gradient is zero, as it should be",
        resolution=resolution,
        target=subject.precision(slot).target,
        elements=subject.leaves[slot].numel(),
        checked=0,
        resolved=0,
        set_aside=0,
        analytic=table.analytic,
        expected=table.expected,
        bound=table.bound,
    )
