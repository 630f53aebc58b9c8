"""A picture of a report."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._core.plot import FAULTY, FINE, GUIDE, literal, subplots
from ._check import Check

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHECKS = 6
_POINTS = 4000


def plot(checks: Iterable[Check]) -> "Figure":
    """For each check, worst first: the two values against each other, and where they differ."""
    order = {"fail": 0, "inconclusive": 1, "pass": 2}
    checks = sorted(checks, key=lambda check: order[check.verdict])[:_CHECKS]
    figure, rows = subplots("Report.plot", len(checks), 2, height=3.2)
    for check, (values, errors) in zip(checks, rows, strict=True):
        analytic, expected = check.analytic.flatten(), check.expected.flatten()
        bound = check.bound.flatten()
        excess = (analytic - expected).abs() / bound
        shown = bound.isfinite() & excess.isfinite() & ((analytic != 0) | (expected != 0))
        for wrong, colour, label in ((False, FINE, "within the bound"), (True, FAULTY, "outside")):
            points = (shown & ((excess > 1) == wrong)).nonzero()[:, 0]
            points = points[:: len(points) // _POINTS + 1]
            position = points if check.method == "probes" else points % check.elements
            style = {"s": 12, "color": colour, "label": label}
            values.scatter(expected[points].tolist(), analytic[points].tolist(), **style)
            errors.scatter(position.tolist(), excess[points].tolist(), **style)

        title = f"{check.name}: {check.verdict}"
        if check.mismatch is not None and check.mismatch.pattern is not None:
            title += f" ({check.mismatch.pattern})"
        values.axline((0, 0), slope=1, color=GUIDE, linewidth=0.8)
        values.set(title=literal(title), xlabel="expected", ylabel="got")
        values.legend()
        errors.axhline(1, color=GUIDE, linewidth=0.8)
        errors.set_yscale("symlog", linthresh=1)
        errors.set_ylim(0, 2 * max(1.0, float(excess.where(shown, 0.0).max())))
        errors.set_xlabel("comparison" if check.method == "probes" else "element (flat index)")
        errors.set_ylabel("difference / bound")
    return figure
