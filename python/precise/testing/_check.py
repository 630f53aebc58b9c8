"""The findings for one tensor, and how they read."""

import math
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

Verdict = Literal["pass", "fail", "inconclusive"]


def _subscript(index: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, index))}]"


def percent(fraction: float) -> str:
    return f"{100 * fraction:.2g}%" if fraction < 0.99 else f"{100 * fraction:.0f}%"


@dataclass(frozen=True)
class Mismatch:
    """The clearest disagreement of one check.

    `index` is None if only many elements moved together show it. `output` is the output's number
    and an index into it, or None for a weighted sum of the outputs.
    """

    input: str
    index: tuple[int, ...] | None
    output: tuple[int, tuple[int, ...]] | None
    analytic: float
    expected: float
    bound: float
    pattern: str | None

    def __str__(self) -> str:
        where = "along a direction" if self.index is None else f"at index {_subscript(self.index)}"
        if self.output is not None:
            where += f", for output {self.output[0]} at {_subscript(self.output[1])}"
        text = f"{where}: got {self.analytic:.6g}, expected {self.expected:.6g} +- {self.bound:.2g}"
        return text if self.pattern is None else f"{text}; pattern: {self.pattern}"


@dataclass(frozen=True, eq=False)
class Check:
    """The findings for one tensor.

    Attributes:
        name: Such as `"inputs[0]"`, `"0.weight"`, `"outputs[0]"` or `"inputs[0] (order 2)"`.
        verdict: `"pass"`, `"fail"` or `"inconclusive"`.
        method: `"jacobian"`, `"probes"` or `"reference"`.
        reason: Why, in words. It is empty for an ordinary pass.
        resolution: The largest error of scale that the comparisons leave possible.
        target: The resolution that a pass needs.
        elements: The tensor's size.
        checked: How many elements were compared one by one.
        resolved: How many of those reached the target on their own.
        set_aside: How many points gave no usable comparison.
        analytic: What the backward gave, in float64: the Jacobian `[outputs, *shape]`, one number
            for each comparison, or the gradient, by `method`.
        expected: What it should have given.
        bound: How far the two may differ. It is infinite for a point that was set aside.
        mismatch: The clearest disagreement, or None.
    """

    name: str
    verdict: Verdict
    method: Literal["jacobian", "probes", "reference"]
    reason: str
    resolution: float
    target: float
    elements: int
    checked: int
    resolved: int
    set_aside: int
    analytic: Tensor = field(repr=False)
    expected: Tensor = field(repr=False)
    bound: Tensor = field(repr=False)
    mismatch: Mismatch | None = None

    def __str__(self) -> str:
        if self.mismatch is not None:
            detail = f"{self.reason} {self.mismatch}"
        elif self.reason:
            detail = self.reason
        else:
            detail = f"resolution {percent(self.resolution)} (needs {percent(self.target)})"
        counts = f"{self.checked} of {self.elements} elements checked singly"
        counts += f", {self.resolved} resolved, {self.set_aside} set aside"
        return f"{self.name}: {self.verdict}: {detail} [{self.method}; {counts}]"


def unresolved(resolution: float, target: float) -> str:
    """Why agreement was not enough."""
    seen = "no error" if math.isinf(resolution) else f"only an error of {percent(resolution)}"
    return f"they agree, but rounding is so coarse that {seen} would show (needs {percent(target)})"
