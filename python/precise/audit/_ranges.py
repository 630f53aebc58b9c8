"""Where the values of a float32 run lie beyond float16's limit."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from .._trace import Call, Health, health, numeric, peak
from ._sites import Site

LIMIT = torch.finfo(torch.float16).max
CLOSE = LIMIT / 4  # A fix also covers values this large, since other inputs will be larger.
_MASKED = -1e8  # Lower values are taken for a mask, which may as well become -inf.


def magnitude(*tensors: Tensor) -> float:
    """The `peak` of `tensors`, less what has been masked."""
    largest = 0.0
    for tensor in numeric(tensors):
        size = peak(tensor)
        if size >= -_MASKED and not tensor.is_complex():
            size = peak(tensor.detach().masked_fill(tensor.detach() <= _MASKED, 0))
        largest = max(largest, size)
    return largest


@dataclasses.dataclass
class Range:
    """The largest magnitudes in the calls of one module."""

    inputs: float = 0.0
    outputs: float = 0.0
    own: float = 0.0  # Among the results of its own ops that are float16 in the real run.
    op: str = ""  # The op that gave `own`.
    grows: bool = False  # One of those ops takes values from below `CLOSE` to above it.
    is_broken: bool = False  # It returns inf or NaN in float32 too.


class Ranges:
    """A `Range` for each module. `float16_ops` are those of the real run, if it used float16."""

    def __init__(self, float16_ops: set[Site] | None = None) -> None:
        self.of: dict[str, Range] = collections.defaultdict(Range)
        self._float16_ops = float16_ops

    def enter(self, module: str, inputs: Iterable[Tensor]) -> None:
        if self._float16_ops is not None:
            self.of[module].inputs = max(self.of[module].inputs, magnitude(*inputs))

    def leave(self, module: str, outputs: list[Tensor]) -> None:
        seen = self.of[module]
        seen.is_broken |= health(outputs) == Health.BROKEN
        if self._float16_ops is not None:
            seen.outputs = max(seen.outputs, magnitude(*outputs))

    def op(self, site: Site, call: Call, results: list[Tensor]) -> None:
        if site in (self._float16_ops or ()) and (size := magnitude(*results)) > CLOSE:
            seen = self.of[site[0]]
            operands = [t for t in call.operands if not any(t is r for r in results)]
            seen.grows |= magnitude(*operands) <= CLOSE
            if size > seen.own:
                seen.own, seen.op = size, str(call)
