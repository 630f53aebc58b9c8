"""Which stages each tensor goes through, and how many calls it may spend."""

import math

import torch
from torch import Tensor

from .._check import Check
from .._subject import Subject, random_weights
from . import groups, integrals, jacobian
from .evidence import Evidence
from .lines import REVIEW_CALLS, Variable
from .probes import Prober
from .verdict import conclude

# Up to these totals, the whole Jacobian is compared.
_JACOBIAN_INPUTS = 256
_JACOBIAN_OUTPUTS = 1024
# Beyond them the calls are bounded, and more tightly from this many elements on.
_CALLS, _LARGE_CALLS, _LARGE = 2000, 500, 2**16
# Among this many elements, a term that all of them share can be lost in each entry's rounding.
_CROWD = 16


def check_numerically(subject: Subject, generator: torch.Generator) -> list[Check]:
    """One check for each tensor that requires grad."""
    weights = random_weights(subject.size, generator)
    checks = groups.check_together(subject, weights, generator)
    sizes = {slot: subject.leaves[slot].numel() for slot in subject.slots if slot not in checks}
    if sum(sizes.values()) <= _JACOBIAN_INPUTS and subject.size <= _JACOBIAN_OUTPUTS:
        checks |= _by_jacobian(subject, list(sizes), weights, generator)
    else:
        checks |= _by_probes(subject, sizes, weights, generator)
    return [checks[slot] for slot in subject.slots]


def _by_jacobian(
    subject: Subject, slots: list[int], weights: Tensor, generator: torch.Generator
) -> dict[int, Check]:
    jacobians = jacobian.of_backward(subject, slots, weights) if slots else {}
    shapes = {subject.call.names[slot]: subject.leaves[slot].shape for slot in slots}
    checks = {}
    for slot in slots:
        evidence = Evidence(Variable(subject, [slot]), weights)
        jacobian.compare(evidence, jacobians, shapes)
        prober = Prober(evidence, generator)
        # Rows of the Jacobian never give the backward two non-zero grad_outputs at once.
        prober.direction(aligned=True)
        if not evidence.is_resolved():
            prober.direction(aligned=True, relative=True)
        if evidence.variable.size > _CROWD:
            prober.whole(scale=True)
            prober.whole(shift=True)
        integrals.sharpen(evidence, limit=math.inf)
        checks[slot] = conclude(evidence, reviews=64)
    return checks


def _by_probes(
    subject: Subject, sizes: dict[int, int], weights: Tensor, generator: torch.Generator
) -> dict[int, Check]:
    large = max(sum(sizes.values()), subject.size) >= _LARGE
    reviews = 2 if large else 8
    # Each tensor needs three lines, and five such fit in 500 calls.
    count = len(sizes)
    budget = (_LARGE_CALLS if large else _CALLS) * max(1.0, count / (5 if large else 10))
    if count < len(subject.slots):
        budget += subject.calls  # What the groups spent.
    checks = {}
    for done, slot in enumerate(sorted(sizes, key=sizes.__getitem__)):
        limit = subject.calls + int(budget - subject.calls) // (count - done)
        evidence = Evidence(Variable(subject, [slot]), weights)
        Prober(evidence, generator).spend(limit - reviews * REVIEW_CALLS)
        integrals.sharpen(evidence, limit)
        checks[slot] = conclude(evidence, max(1, (limit - subject.calls) // REVIEW_CALLS))
    return checks
