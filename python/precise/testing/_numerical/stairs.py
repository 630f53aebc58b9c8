"""Telling a function's own stairs from those of rounding.

A staircase has two slopes: zero on a tread, and its trend. Where rounding made the stairs, a right
backward gives the trend. Where they are the function's own, as in `round`, it gives zero.
"""

import math

import torch
from torch import Tensor

from .._graph import has_16_bit_values
from .evidence import Evidence
from .ladder import LEVELS, Estimator, have_moved
from .lines import Line, Variable

# The stairs of rounding shrink with the input, and a function's own do not. So these come into view
# once the input is this many times smaller. In a wide dtype a closer look would also find the
# stairs that a cancellation leaves, as in (x + 100) - 100.
_ZOOMS, _WIDE_ZOOMS = (2**6, 2**9, 2**12), (2**8,)


def looks_stepped(evidence: Evidence) -> bool:
    return 2 * evidence.tally["stepped"] > evidence.tally["moved"]


def has_own_stairs(evidence: Evidence, element: int) -> bool:
    """Whether, nearer to zero, an element meets stairs that are too high to be rounding."""
    (slot,) = evidence.variable.slots
    for zoom in _ZOOMS if evidence.precision.is_16_bit else _WIDE_ZOOMS:
        subject = evidence.subject.moved_to({slot: evidence.subject.leaves[slot].detach() / zoom})
        if subject is None:
            continue
        line = Variable(subject, [slot]).axis(element)
        samples, steps = line.sample().double(), line.steps[:, None]
        if (moved := have_moved(samples, subject.values)).any():
            centre, samples = subject.values[moved], samples[:, moved]
            slopes = Estimator(centre, samples, steps, evidence.precision, narrow=False).slopes()
            if (slopes.stepped & slopes.still).all():
                return True
    return False


def follows_the_trend(evidence: Evidence) -> bool:
    """Whether the backward was compared with the trend of stairs that no rounding explains."""
    if 4 * evidence.tally["trend"] <= evidence.tally["single"]:
        return False
    return evidence.precision.is_16_bit or not has_16_bit_values(evidence.subject, evidence.weights)


def is_on_a_tread(
    line: Line, slopes: Tensor, errors: Tensor, analytic: float, expected: float
) -> bool:
    """Whether the slope was measured between two roundings of a factor that has nearly cancelled.

    In bfloat16, 1 + tanh(x) near -3 takes only a few values, and its product with x has a clean but
    false slope between them. That ends in a jump nearby, which is no larger than a rounding of the
    function's larger values, and which makes up for what the backward was off by.
    """
    steps = line.steps[:LEVELS, None]
    # How far each sample lies from the measured line, towards the backward's.
    away = (slopes - expected) * math.copysign(1, analytic - expected) * steps
    rounding = errors * steps
    growth = 3 * (steps[1:] / steps[:-1]) ** 2  # Curvature could not add so much in one level.
    is_jump = away[1:] > growth * torch.maximum(away.abs(), rounding / 2)[:-1]
    is_jump &= (steps <= steps[-1] / 4)[1:]
    is_jump &= away[1:] <= 4 * rounding.nan_to_num(0, 0).max()
    return bool((is_jump & (away >= abs(analytic - expected) * steps / 2)[1:]).any())
