"""A plan as text."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._core.tensors import dtype_name
from ._steps import Step, describe_bytes, describe_cost, fold

if TYPE_CHECKING:
    from ._plan import Plan

_MOST_RUNS = 4  # Layer numbers that take more ranges than this are written as a star.


def render(plan: Plan) -> str:
    dtype, count = dtype_name(plan.dtype), len(plan.steps)
    lines = [f"Plan for {dtype}: {count or 'no'} step{'s' * (count != 1)}"]
    families: dict[object, list[Step]] = defaultdict(list)
    for step in plan.steps:
        families[step.family, step.what].append(step)
    for steps in families.values():
        times = f" (x{len(steps)})" if steps[1:] else ""
        lines.append(f"  {_fold_names([step.where for step in steps])}{times}: {steps[0].what}")
        reason = f"{steps[0].why}; " if steps[0].why else ""
        lines.append(f"      {reason}{_cost(steps)}")

    gain = plan.cast_error / plan.error if plan.error else math.inf
    lines.append(
        f"Error ({plan.metric}): {_figure(plan.cast_error)} for the plain cast, "
        f"{_figure(plan.error)} with the plan"
        + (f" ({gain:,.{int(gain < 10)}f} times lower)" if 1.05 < gain < math.inf else "")
    )
    if plan.tolerance is not None:
        lines.append(f"Tolerance: {plan.tolerance:g}, {'met' if plan.met else 'NOT met'}")
    share = f" ({plan.extra_bytes / plan.cast_bytes:.2%})" if plan.cast_bytes else ""
    moved = sum(step.multiply_adds for step in plan.steps)
    lines.append(
        f"Cost: {describe_bytes(plan.extra_bytes)} extra{share}, and "
        f"{moved:.2%} of multiply-adds on float32 operands"
    )
    if math.isfinite(plan.headroom):
        factor = f"{float(f'{plan.headroom:.2g}'):,g}"
        place = f", at {plan.tightest}" if plan.tightest else ""
        lines.append(f"Least headroom below {dtype}'s limit: {factor} times{place}")
    return "\n".join(lines)


def _cost(steps: Sequence[Step]) -> str:
    return describe_cost(sum(s.extra_bytes for s in steps), sum(s.multiply_adds for s in steps))


def _figure(error: float) -> str:
    return f"{error:.3g}" if math.isfinite(error) else "not finite"


def _fold_names(names: Sequence[str]) -> str:
    """Such as `layers.{0-3,7}.mlp`, for names that differ only in their layer numbers."""
    parts = []
    for column in zip(*(name.split(".") for name in names), strict=True):
        if len(set(column)) == 1 or fold(column[0]) != "*":
            parts.append(column[0])
            continue
        numbers = {int(part) for part in column}
        starts = sorted(n for n in numbers if n - 1 not in numbers)
        ends = sorted(n for n in numbers if n + 1 not in numbers)
        runs = [str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)]
        parts.append("{" + ",".join(runs) + "}" if len(runs) <= _MOST_RUNS else "*")
    return ".".join(parts) or "(model)"
