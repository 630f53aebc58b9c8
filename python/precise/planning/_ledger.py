"""What the survey finds, in a form that can price any choice of steps without another run.

Note [Rounding as a covering problem]
Every step that could be taken is an *option*, with a bit of its own. A value is float32 if any of
a certain set of options is taken: those that widen it, or an operand that it is promoted by. That
set is the value's *mask*. Rounding the value costs some error, which is paid unless the chosen
options meet its mask. So the predicted error of a choice is a sum over the masks that it misses.

A product rounds a wide operand, but loses nothing more on one that is narrow already. That is a
cost under the product's own mask, and the same cost, negated, under the union of both masks.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ._observe import Site

ALWAYS = 1  # Part of every choice: the mask of a value that is wide in the plain cast too.


class Key(NamedTuple):
    """An option, in the words of a step. A "pin" or a "widen" names the tensors that it keeps."""

    kind: str
    where: str
    op: str | None = None
    product: int | None = None
    tensors: tuple[str, ...] = ()


@dataclasses.dataclass
class Tally:
    """What was seen of one product, over all batches."""

    multiply_adds: int = 0
    has_kernel: bool = True
    peaks: dict[int, float] = dataclasses.field(default_factory=dict)  # Of the scalable operands.
    result_peak: float = 0.0
    weight: str | None = None
    rows: int = 0
    loss_sum: Tensor | None = None  # Of what rounding the weight did to each channel of the result.
    loss_squares: float = 0.0

    def offset(self) -> Tensor | None:
        """The mean loss, shrunk by the share of it that is chance in so few rows."""
        if self.loss_sum is None or self.rows < 2:
            return None
        mean = self.loss_sum / self.rows
        signal = float(mean.square().sum())
        chance = (self.loss_squares / self.rows - signal) / (self.rows - 1)
        return mean * (1 - chance / signal) if signal > chance >= -signal else None


class Ledger:
    """See Note [Rounding as a covering problem].

    Attributes:
        bits: Of the options, in the order in which the model runs.
        costs: By mask, the growth of the output's squared error.
        flips: The same for discrete choices, in units of their own.
        peaks: By mask and place, the largest magnitude.
        products: By module and label.
        multiply_adds: Of all products.
        cached: The options that would widen the keys or values of attention.
        followers: For a cast's bit, its module and the mask of that module's inputs.
        sites: Whether each site gave a NaN or +inf in float32.
    """

    def __init__(self) -> None:
        self.bits: dict[Key, int] = {}
        self.costs: dict[int, float] = defaultdict(float)
        self.flips: dict[int, float] = defaultdict(float)
        self.peaks: dict[tuple[int, str], float] = {}
        self.products: dict[tuple[str, int | None], Tally] = defaultdict(Tally)
        self.multiply_adds: Counter[str] = Counter()
        self.attention: set[str] = set()
        self.cached = 0
        self.followers: dict[int, tuple[str, int]] = {}
        self.sites: dict[Site, bool] = {}

    def bit(self, key: Key) -> int:
        return self.bits.setdefault(key, 2 << len(self.bits))

    def note_peak(self, mask: int, place: str, peak: float) -> None:
        if not mask & ALWAYS:
            self.peaks[mask, place] = max(self.peaks.get((mask, place), 0.0), peak)


def bits_of(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask)
        mask ^= lowest
