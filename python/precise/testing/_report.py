"""What `gradcheck` returns, and how it reads."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ._check import Check, Mismatch, Verdict, percent
from ._plot import plot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LISTED_PASSES = 8


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The outcome of `gradcheck`. It is truthy only on a pass.

    Attributes:
        verdict: `"pass"`, `"fail"` or `"inconclusive"`.
        checks: The findings for each tensor, by its name.
        notes: What concerns the whole call, such as why nothing could be checked.
        calls: How often `fn` was called.
        grad_outputs: Those for which a check against a reference gives its gradients.
        broken_rules: The name of each rule that was broken, and how.
        unseen: What could be wrong although the verdict is a pass.
    """

    verdict: Verdict
    checks: dict[str, Check]
    notes: tuple[str, ...]
    calls: int
    grad_outputs: tuple[Tensor, ...] = ()
    broken_rules: tuple[tuple[str, str], ...] = ()
    unseen: tuple[str, ...] = ()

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
        """The clearest disagreement of each tensor that failed."""
        return [check.mismatch for check in self.checks.values() if check.mismatch is not None]

    def plot(self) -> "Figure":
        """Draw the backward against what was expected. Needs matplotlib."""
        if not self.checks:
            raise ValueError(f"nothing was compared, so there is nothing to plot:\n{self}")
        return plot(self.checks.values())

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
        rules = [f"rule {name!r} is broken: {how}" for name, how in self.broken_rules]
        unseen = [f"not seen: {what}" for what in self.unseen if self]
        return "\n  ".join([head, *rules, *self.notes, *others, *passes, *unseen])


class GradcheckError(AssertionError):
    """The verdict was not a pass. `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
