"""A second test of each disagreement, before it becomes a failure."""

import math
from dataclasses import replace

from .._check import Mismatch
from .._comparisons import MANY, Comparisons
from .._subject import unravel
from .evidence import Evidence, Source
from .stairs import is_on_a_tread


class Review:
    """Goes through the rows of `table` that disagree, and sets aside those that it cannot confirm.

    Attributes:
        mismatch: The first that was confirmed, or None.
        unheard: How many rows disagree, if there were more than `limit`; else 0.
    """

    def __init__(self, evidence: Evidence, table: Comparisons, limit: int) -> None:
        self._evidence, self._table = evidence, table
        self._has_jumps = False
        self.mismatch: Mismatch | None = None

        excess = table.excess()
        suspects = (excess > 1).nonzero()[:, 0]
        suspects = suspects[excess[suspects].argsort(descending=True, stable=True)]
        # Single elements go first, since they say where; but the worst sum is always heard.
        single = table.element[suspects] != MANY
        singles, sums = suspects[single].tolist(), suspects[~single].tolist()
        queue = [*singles[:1], *sums[:1], *singles[1:], *sums[1:]]
        self.unheard = len(queue) if len(queue) > limit else 0
        # Among thousands of rows a few will meet unusual noise, so a rare mismatch must be plain.
        informative = int((table.expected.abs() > table.bound).sum())
        margin = 1.0 if 10 * len(queue) > informative else 2.5
        for row in queue[:limit]:
            if self._is_confirmed(row, margin):
                self.mismatch = self._describe(row)
                break
            table.bound[row] = math.inf
            if table.element[row] != MANY:
                evidence.rough_elements.add(int(table.element[row]))

    def _source(self, row: int) -> tuple[Source, float]:
        """A row's source, and the weight that its values were divided by."""
        evidence, table = self._evidence, self._table
        if evidence.jacobian_levels is None or row in evidence.sources:
            source = evidence.sources[row]
            return replace(source, weights=source.weights.double()), 1.0
        output, line = int(table.output[row]), evidence.variable.axis(int(table.element[row]))
        level, weights = int(evidence.jacobian_levels[row]), evidence.one_hot(output)
        source = Source(line, level, weights, line.one_sided(line.sample(), weights))
        return source, float(evidence.weights[output])

    def _is_confirmed(self, row: int, margin: float) -> bool:
        table = self._table
        analytic, expected = float(table.analytic[row]), float(table.expected[row])
        if not math.isfinite(analytic):
            return True
        source, weight = self._source(row)
        slopes, errors = source.one_sided[0] / weight, source.one_sided[1] / abs(weight)
        # Close-set jumps add up to a trend that is no derivative. Between them the backward holds.
        off_trend = (slopes - expected).abs() > table.bound[row] + 2 * errors
        holds_between = (off_trend & ((slopes - analytic).abs() <= errors))[: source.level].any()
        if holds_between or is_on_a_tread(source.line, slopes, errors, analytic, expected):
            self._has_jumps = True
            return False
        if self._has_jumps and table.element[row] == MANY:
            return False
        mean, doubt, noise = source.line.review(source.level, source.weights, analytic * weight)
        bound = max(margin * float(table.bound[row]), noise / abs(weight))
        if abs(analytic - expected) <= bound:
            return False
        return abs(mean / weight - expected) > bound + doubt / abs(weight)

    def _describe(self, row: int) -> Mismatch:
        evidence, table, variable = self._evidence, self._table, self._evidence.variable
        element, output = int(table.element[row]), int(table.output[row])
        source, divided = self._source(row)
        # One output's derivative is shown without the weight that it was taken with.
        weight = 1.0 if output == MANY else float(source.weights[output]) / divided
        if evidence.ignores_grad_output:
            pattern: str | None = "ignores grad_output"
        elif not evidence.connected:
            pattern = "no gradient"
        else:
            pattern = table.pattern(variable.shape)
        if pattern is None and source.line.moves_whole:
            pattern = "a missing term that the elements share, such as a mean"
        return Mismatch(
            variable.name,
            None if element == MANY else unravel(element, variable.shape),
            None if output == MANY else evidence.subject.locate(output),
            float(table.analytic[row]) / weight + 0.0,
            float(table.expected[row]) / weight + 0.0,
            float(table.bound[row]) / abs(weight),
            pattern,
        )
