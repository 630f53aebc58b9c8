"""What `gradcheck` returns, and how it reads."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Verdict = Literal["pass", "fail", "inconclusive"]

_LISTED_PASSES = 8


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
    """The findings for one tensor. docs/gradcheck.md describes each field."""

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


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The outcome of `gradcheck`. It is truthy only on a pass."""

    verdict: Verdict
    checks: dict[str, Check]
    notes: tuple[str, ...]
    calls: int
    grad_outputs: tuple[Tensor, ...] = ()

    @property
    def resolution(self) -> float:
        """The scale error that would have been seen in whichever gradient is hardest to check."""
        return max((check.resolution for check in self.checks.values()), default=math.inf)

    @property
    def set_aside(self) -> int:
        """How many points gave no usable comparison."""
        return sum(check.set_aside for check in self.checks.values())

    @property
    def mismatches(self) -> list[Mismatch]:
        return [check.mismatch for check in self.checks.values() if check.mismatch is not None]

    def plot(self) -> "Figure":
        """Draw the backward against what was expected. Needs matplotlib."""
        from ._plot import plot

        return plot(self)

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        head = f"gradcheck: {self.verdict}"
        if self:
            head += f", resolution {percent(self.resolution)}"
        passes = [str(check) for check in self.checks.values() if check.verdict == "pass"]
        others = [str(check) for check in self.checks.values() if check.verdict != "pass"]
        if len(passes) > _LISTED_PASSES:
            passes = [f"{len(passes)} tensors pass"]
        return "\n  ".join([head, *self.notes, *others, *passes])


class GradcheckError(AssertionError):
    """The verdict was not a pass. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def unresolved(resolution: float, target: float) -> str:
    """Why agreement was not enough."""
    seen = "no error" if math.isinf(resolution) else f"only an error of {percent(resolution)}"
    return f"they agree, but rounding is so coarse that {seen} would show (needs {percent(target)})"
