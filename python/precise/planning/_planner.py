"""From a model and some batches to a plan that has been run."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._core import autocast
from .._core.batches import check_batches, unwrap
from .._core.progress import progress
from .._core.switches import tool
from .._core.tensors import dtype_name
from ._apply import sizes_of, tensors_of
from ._checks import check_arguments, check_model, check_reference
from ._metrics import find_metric
from ._options import Options
from ._plan import Plan
from ._runs import Runs
from ._search import Search
from ._steps import HEADROOM
from ._survey import survey
from ._verify import Outcome, Verifier, measure, run_plainly

_WORTH_STEPS = 0.98  # With an error above this share of the plain cast's, a plan buys little.
_MOST_BISECTIONS = 8


@tool
def plan(
    model: nn.Module,
    batches: Iterable[Any],
    dtype: torch.dtype,
    *,
    metric: str | Callable[[Any, Any], Any] = "l2",
    tolerance: float | None = None,
    budget: float = 0.02,
) -> Plan:
    """Find, by measurement, what a model must keep in float32 to run well in 16 bits.

    Nothing is changed: call :meth:`Plan.apply` on the result.

    Args:
        model: In float32 or in 16 bits. It runs in the mode that it is in, so call ``eval()``.
        batches: Each is a tensor, a dict of keyword arguments, or a tuple or list of positional
            arguments, of which those that ``forward`` has no place for (labels) are left out.
        dtype: ``torch.float16`` or ``torch.bfloat16``.
        metric: The error against the model in float32 arithmetic: ``"l2"`` (relative), ``"kl"``
            (the mean over positions, of the softmax of the last dimension), or a function of
            ``(output, reference)``. The named ones take ``logits`` if the output has them, else
            all its floating tensors.
        tolerance: Find the cheapest plan with at most this error. Without it, find the plan with
            the least error.
        budget: The most extra bytes, as a share of the plain cast's. It also bounds the share of
            multiply-adds that move to float32 operands.

    Returns:
        The plan. If it misses the tolerance or its output is not finite, a warning says why and
        its ``met`` is false.

    Example:
        >>> plan = precise.plan(model, batches, torch.float16, metric="kl")
        >>> plan.apply(model)
    """
    check_model("plan", model)
    model = unwrap(model)
    check_arguments(model, dtype, tolerance, budget)
    judge = find_metric(metric)
    check_batches("plan", batches)
    # Every run must see the same batches, also of a loader that shuffles or can be read only once.
    if not (batches := list(batches)):
        raise ValueError("plan: batches is empty or used up; give at least one batch")

    with (
        progress("plan", unit="runs") as bar,
        torch.inference_mode(False),
        torch.no_grad(),
        autocast.off(tensors_of(model).values()),
    ):
        runs = Runs(model, batches, dtype, judge, bar.update)
        remark = check_reference(runs)
        planner = _Planner(runs, float(budget))
        result, obstacle = planner.plan(None if tolerance is None else float(tolerance))
    for message in filter(None, (remark, obstacle)):
        warnings.warn(message, stacklevel=3)
    return result


class _Planner:
    def __init__(self, runs: Runs, budget: float) -> None:
        self._runs = runs
        self._cast_error = runs.cast_error()
        plain, self._least, rounded = run_plainly(runs)
        ledger = survey(runs, plain, rounded)
        self._options = Options(runs.model, ledger, plain, rounded, runs.dtype, budget)
        measured = None
        if runs.metric.power and math.isfinite(self._cast_error):
            measured = len(runs.batches) * self._cast_error**runs.metric.power
        self._search = Search(self._options, measured)
        self._verifier = Verifier(runs, plain, self._options)
        self._tried: dict[int, Outcome] = {}

    def plan(self, tolerance: float | None) -> tuple[Plan, str | None]:
        """The plan, and a warning if it needs one."""
        runs = self._runs
        chosen = self._least_error() if tolerance is None else self._cheapest(tolerance)
        outcome = self._try(chosen)
        error = measure(runs, outcome.steps, outcome.trusted)
        if outcome.trusted and error > 2 * outcome.error:
            outcome.trusted = {}
            error = measure(runs, outcome.steps, {})
        if error > self._cast_error:
            chosen, outcome = 0, self._try(0)
            error = measure(runs, outcome.steps, outcome.trusted)

        peaks = self._options.peaks_left(chosen) | outcome.peaks
        place = max(peaks, key=peaks.__getitem__, default="")
        is_tight = runs.dtype == torch.float16 and peaks.get(place, 0) > 0
        weights = [p.dtype for p in runs.model.parameters() if p.is_floating_point()]
        result = Plan(
            dtype=runs.dtype,
            steps=outcome.steps,
            metric=runs.metric.name,
            error=error,
            cast_error=self._cast_error,
            met=math.isfinite(error) and (tolerance is None or error <= tolerance),
            tolerance=tolerance,
            cast_bytes=self._options.cast_bytes,
            headroom=self._options.limit / peaks[place] if is_tight else math.inf,
            tightest=place if is_tight else "",
            from_float32=all(dtype.itemsize > 2 for dtype in weights),
            sizes=sizes_of(runs.model),
            trusted=outcome.trusted,
        )
        return result, self._obstacle(result, chosen, outcome)

    def _try(self, chosen: int) -> Outcome:
        """The choice 0 is the plain cast."""
        if chosen not in self._tried:
            reasons = self._search.reasons(chosen, self._runs.metric.power)
            steps = [*self._least, *self._options.steps(chosen, reasons)]
            self._tried[chosen] = self._verifier.run(steps, repair=bool(chosen))
        return self._tried[chosen]

    def _least_error(self) -> int:
        search = self._search
        chosen = search.prune(search.best())
        if self._try(chosen).error < _WORTH_STEPS * self._cast_error:
            return chosen
        if not search.needs and math.isfinite(self._cast_error):
            return 0
        # Overflow must still be dealt with, by whichever plan does no harm.
        least = search.ladder(chosen)[-1]
        return min((least, chosen), key=lambda choice: self._try(choice).error)

    def _cheapest(self, tolerance: float) -> int:
        search = self._search
        if not search.needs and self._cast_error <= tolerance:
            return 0
        goal = min(tolerance, self._cast_error)
        usual = search.prune(search.best())
        tops = (usual, search.best(), search.best(spare_cache=False))
        top = next((choice for choice in tops if self._try(choice).error <= goal), None)
        if top is None:
            return min(tops, key=lambda choice: self._try(choice).error)
        ladder = search.ladder(top)
        good, bad = 0, len(ladder)
        for _ in range(_MOST_BISECTIONS):
            if bad - good > 1:
                middle = (good + bad) // 2
                is_good = self._try(ladder[middle]).error <= goal
                good, bad = (middle, bad) if is_good else (good, middle)
        return ladder[good]

    def _obstacle(self, plan: Plan, chosen: int, outcome: Outcome) -> str | None:
        budget, dtype = self._options.budget, dtype_name(plan.dtype)
        causes = [outcome.obstacle] if outcome.obstacle else []
        if unmet := self._search.unmet(chosen):
            peak, place, needed = unmet[0]
            cure = (
                "no step reaches it"
                if needed is None
                else f"its step takes a budget of {needed:.2g}"
            )
            if needed is not None and needed <= budget:
                cure = "the steps for it do not fit the budget together, or add to the error"
            causes.insert(0, f"{place} reaches {peak:,.6g}, and {cure}")
        if not math.isfinite(plan.error):
            problem = f"the output stays non-finite in {dtype} within a budget of {budget:g}"
        elif not plan.met:
            problem = (
                f"the least error found within a budget of {budget:g} is {plan.error:.3g}, which "
                f"misses the tolerance of {plan.tolerance:g}"
            )
            causes += self._search.largest_left(chosen)
        elif unmet:
            problem = f"a value stays within a factor of {HEADROOM} of {dtype}'s limit"
        else:
            return None
        return f"plan: {problem}" + (f": {'; '.join(causes)}" if causes else "")
