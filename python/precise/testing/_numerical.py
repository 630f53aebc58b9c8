"""Checking a backward against finite differences. See Note [The ladder]."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ._comparisons import MANY, Comparisons, rearrangements
from ._differences import SAMPLES, STILL_LEVEL, Estimator, Slopes
from ._lines import REVIEW_CALLS, Line, Variable
from ._precision import Precision, typical
from ._report import Check, Mismatch, Verdict, unresolved
from ._subject import Subject, random_weights, unravel

# Up to these totals, the whole Jacobian is compared.
_JACOBIAN_INPUTS = 256
_JACOBIAN_OUTPUTS = 1024
# Beyond them the calls are bounded, and more tightly from this many elements on.
_CALLS, _LARGE_CALLS, _LARGE = 2000, 500, 2**16
_RANDOM_ELEMENTS = 8
# Outputs per pass of the estimator, which holds a few hundred numbers for each.
_CHUNK = 4096


@dataclass(frozen=True)
class _Source:
    """How one row was measured, which is enough to measure it again."""

    line: Line
    level: int
    weights: Tensor
    one_sided: tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Probe:
    """The slopes of every output along one line, at one level."""

    line: Line
    level: int
    samples: Tensor
    moved: Tensor
    slope: Tensor
    bound: Tensor


def _moved(samples: Tensor, centre: Tensor) -> Tensor:
    """Whether each output changed anywhere, or is not defined next to the point."""
    centre = centre.to(samples.dtype)
    undefined = samples.isnan()
    edge = undefined[: 2 * (STILL_LEVEL + 1)].any(0)
    return ((samples != centre) & ~undefined).any(0) | edge


def _still_bound(centre: Tensor, step: Tensor, precision: Precision) -> Tensor:
    """The slope that could hide in an output that never moved."""
    return precision.ulp(centre) / step


class _Examination:
    """Gathers comparisons for one tensor, reviews the mismatches and gives a verdict."""

    def __init__(
        self, subject: Subject, slot: int, weights: Tensor, generator: torch.Generator
    ) -> None:
        self.subject = subject
        self.variable = Variable(subject, slot)
        self.precision = self.variable.precision
        self.name = subject.call.names[slot]
        self.shape = subject.call.tensors[slot].shape
        self.generator = generator

        self.weights = weights
        self.connected = subject.base.backward(self.weights, [slot])[0] is not None
        self.gradient = self.variable.gradient(self.weights)
        self.regular = self.gradient.isfinite() & self.variable.values.isfinite()

        self.parts: list[Comparisons] = []
        # For the rows that disagree, by their number in the table of all the parts.
        self.sources: dict[int, _Source] = {}
        self.jacobian_levels: Tensor | None = None
        self.probed: set[int] = set()
        self.rough_elements: set[int] = set()
        self.rough_outputs = 0
        self.tally: Counter[str] = Counter()
        self.leads: list[int] = []
        self.narrow = False
        self.has_jumps = False

    def _random(self, size: int) -> Tensor:
        return random_weights(size, self.generator)

    def _one_hot(self, output: int) -> Tensor:
        weights = torch.zeros_like(self.weights)
        weights[output] = self.weights[output]
        return weights

    def _allowance(self, expected: Tensor, neighbours: Tensor | float) -> Tensor:
        """The backward's own rounding: of the value, and of the terms that cancel in it."""
        precision = self.precision
        cancelled = max(precision.eps, precision.slack / 8) * neighbours
        return precision.slack * expected.abs() + cancelled + precision.subnormal

    def _estimator(self, outputs: Tensor, samples: Tensor, steps: Tensor) -> Estimator:
        centre = self.subject.values[outputs]
        estimator = Estimator(centre, samples.double(), steps, self.precision, self.narrow)
        self.narrow = estimator.narrow
        return estimator

    def _count(self, slopes: Slopes) -> None:
        self.tally["moved"] += len(slopes.slope)
        for name in ("stepped", "still", "quiet"):
            self.tally[name] += int(getattr(slopes, name).sum())

    def compare_jacobian(self, jacobians: dict[str, Tensor], shapes: dict[str, torch.Size]) -> None:
        """Compare every entry of `jacobians[name]`, which is `[outputs, elements]`."""
        analytic, centre = jacobians[self.name], self.subject.values
        elements = self.variable.values.isfinite().nonzero()[:, 0].tolist()
        expected, bound = torch.zeros_like(analytic), torch.full_like(analytic, math.inf)
        levels = torch.full_like(analytic, STILL_LEVEL, dtype=torch.int64)
        rough = torch.zeros_like(analytic, dtype=torch.bool)
        if elements:
            lines = [self.variable.axis(element) for element in elements]
            samples = torch.stack([line.sample() for line in lines], dim=2)
            steps = torch.stack([line.steps for line in lines], dim=1)
            bound[:, elements] = _still_bound(centre[:, None], steps[STILL_LEVEL], self.precision)
            rows, columns = _moved(samples, centre[:, None]).nonzero().unbind(1)
            if len(rows):
                slopes = Slopes.cat(
                    [
                        self._estimator(r, samples[:, r, c], steps[:, c]).slopes()
                        for r, c in zip(rows.split(_CHUNK), columns.split(_CHUNK), strict=True)
                    ]
                )
                self._count(slopes)
                entries = rows, columns.new_tensor(elements)[columns]
                # A staircase has two defensible slopes: that of a tread, and the trend.
                tread = slopes.flat & (analytic[entries] == 0) & self.connected
                expected[entries] = slopes.slope.masked_fill(tread, 0.0)
                bound[entries] = slopes.bound.masked_fill(tread, 0.0)
                levels[entries], rough[entries] = slopes.level, slopes.rough & ~tread

        largest = expected.abs().amax(0)
        bound += self._allowance(
            expected,
            torch.maximum(largest, expected.abs().amax(1, keepdim=True)) + typical(largest),
        )
        aside = rough.any(0) | ~self.variable.values.isfinite()
        bound.masked_fill_(~analytic.isfinite() & (aside | self._may_overflow(largest)), math.inf)
        self.rough_elements.update((aside | bound.isinf().all(0)).nonzero()[:, 0].tolist())
        self.regular &= ~aside
        self.probed.update(range(self.variable.size))
        self.jacobian_levels = levels.flatten()

        undone = rearrangements(jacobians, self.name, shapes)
        if analytic.shape[0] == analytic.shape[1]:
            undone["transposed Jacobian"] = analytic.T
        rows = torch.arange(analytic.numel(), device="cpu")
        self.parts.append(
            Comparisons(
                rows % self.variable.size,
                rows // self.variable.size,
                analytic.flatten(),
                expected.flatten(),
                bound.flatten(),
                {name: values.flatten() for name, values in undone.items()},
            )
        )

    def _may_overflow(self, slope: Tensor) -> Tensor:
        return slope > self.precision.largest / 4

    def _measure(self, line: Line) -> tuple[_Probe, int]:
        """The slopes along a line, and how many outputs had to be set aside."""
        samples, centre, steps = line.sample(), self.subject.values, line.steps[:, None]
        moved = _moved(samples, centre)
        slope = torch.zeros_like(centre)
        bound = _still_bound(centre, steps[STILL_LEVEL], self.precision)
        outputs = moved.nonzero()[:, 0]
        if not len(outputs):
            return _Probe(line, STILL_LEVEL, samples, moved, slope, bound), 0

        def estimator(chosen: Tensor) -> Estimator:
            return self._estimator(chosen, samples[:, chosen], steps)

        # One level for all, since each level has its own rounded direction.
        if len(outputs) <= _CHUNK:
            whole = estimator(outputs)
            level = whole.common_level()
            slopes = whole.slopes(level)
        else:
            some = torch.randint(len(outputs), (_CHUNK,), generator=self.generator, device="cpu")
            level = estimator(outputs[some]).common_level()
            slopes = Slopes.cat([estimator(part).slopes(level) for part in outputs.split(_CHUNK)])
        self._count(slopes)
        # Without the Jacobian it is not known which slope of a staircase the backward took.
        tread = slopes.flat & self.connected & (slopes.slope != 0)
        slope[outputs] = slopes.slope.masked_fill(tread, 0.0)
        bound[outputs] = slopes.bound.masked_fill(tread, math.inf)
        if self.connected and self.gradient[line.elements].any():
            trend = tread & slopes.stepped & ~slopes.still
            slope[outputs[trend]], bound[outputs[trend]] = slopes.slope[trend], slopes.bound[trend]
        return _Probe(line, level, samples, moved, slope, bound), int(
            (slopes.rough & ~slopes.flat).sum()
        )

    def _project(self, probe: _Probe, weights: Tensor, *, random: bool = False) -> Comparisons:
        """Compare one weighted sum of the outputs' slopes."""
        line = probe.line
        gradient = self.variable.gradient(weights)
        terms = gradient[line.elements] * probe.line.tangent(probe.level)
        errors = (weights * probe.bound).where(weights != 0, 0.0).abs()
        # With random signs the errors add like a random walk: by Hoeffding's inequality they
        # exceed 6 times their norm with probability 3e-8.
        bound = torch.minimum(errors.sum(), 6 * errors.norm()) if random else errors.sum()
        expected = weights @ probe.slope
        single = len(line.elements) == 1
        if single:
            spread = (weights * probe.slope).norm() + typical(self.gradient[:_LARGE])
        else:
            spread = 4 * terms.norm().nan_to_num(0, 0)
        bound += self._allowance(expected, spread)
        bound += self.precision.subnormal * line.direction.norm()

        outputs = weights.nonzero()[:, 0]
        element = line.elements if single else line.elements.new_tensor([MANY])
        output = outputs if len(outputs) == 1 else outputs.new_tensor([MANY])
        undone = rearrangements({self.name: gradient}, self.name, {self.name: self.shape})
        return Comparisons(
            element,
            output,
            terms.sum()[None],
            expected[None],
            bound[None],
            {name: g[line.elements].sum()[None] for name, g in undone.items() if single},
        )

    def _record(
        self, probe: _Probe, weights: Tensor, *, random: bool = False, excused: bool = True
    ) -> Comparisons:
        row = self._project(probe, weights, random=random)
        if excused and not row.analytic.isfinite():
            row.bound[0] = math.inf
        if row.excess() > 1:
            one_sided = probe.line.one_sided(probe.samples, probe.level, weights)
            number = sum(len(part.bound) for part in self.parts)
            # Weights are multiples of 1/16, so they can be kept in a quarter of the space.
            self.sources[number] = _Source(probe.line, probe.level, weights.half(), one_sided)
        self.parts.append(row)
        return row

    def _aligned(self, probe: _Probe) -> Tensor:
        """Weights under which the clearest slopes add up, so that size costs no power."""
        relative = probe.bound / probe.slope.abs()
        known = relative[probe.moved & relative.isfinite()]
        if not len(known):
            return torch.zeros_like(relative)
        limit = max(float(known.median()), self.precision.slack)
        if known.min() < self.precision.target / 4:
            limit = min(limit, self.precision.target / 2)
        return -self.weights.abs() * probe.slope.sign() * (relative <= limit)

    def probe_element(self, element: int) -> None:
        self.probed.add(element)
        if not self.variable.values[element].isfinite():
            self.rough_elements.add(element)
            return
        probe, rough = self._measure(self.variable.axis(element))
        excused = bool(rough or self._may_overflow(probe.slope.abs().max()))
        if rough or (excused and not self.regular[element]):
            self.rough_elements.add(element)
        usable = probe.bound.isfinite()
        if probe.moved.any():
            usable &= probe.moved
        if probe.slope.any():
            clearest = int((probe.slope.abs() / probe.bound).nan_to_num(0).argmax())
            self._record(probe, self._one_hot(clearest), excused=excused)
        if usable.sum() > 1 or not probe.slope.any():
            self._record(probe, self.weights * usable, random=True, excused=excused)
        if probe.slope.count_nonzero() > 1:
            self._record(probe, self._aligned(probe), excused=excused)

    def probe_direction(self, *, aligned: bool, relative: bool = False) -> None:
        """Move all the elements at once.

        Moving each the way that its gradient points makes a reduction's terms add up.
        """
        signs = self._random(self.variable.size).sign()
        if aligned:
            fallback = self.variable.values.sign() if relative else torch.ones_like(signs)
            signs = self.gradient.sign().where(self.gradient != 0, fallback)
        line = self.variable.direction(signs.where(self.regular, 0.0), relative=relative)
        if len(line.elements) < 2:
            return
        probe, rough = self._measure(line)
        if self.jacobian_levels is None:
            self.rough_outputs = max(self.rough_outputs, rough)

        if relative:  # Its steps can be too short for an output's standing still to mean anything.
            probe.bound.masked_fill_(~probe.moved, math.inf)
        finite = probe.bound[probe.bound.isfinite()]
        # A few wide bounds would hide an error in all the other outputs.
        sharp = probe.bound <= 16 * typical(finite[probe.moved[probe.bound.isfinite()]], math.inf)
        scattered = self._random(self.subject.size) * (sharp & probe.bound.isfinite())
        for weights, random in ((self._aligned(probe), False), (scattered, True)):
            row = self._record(probe, weights, random=random)
            if self.jacobian_levels is None and not self.leads and row.excess() > 1:
                self.leads += self._bisect(probe, weights)
        if self.jacobian_levels is None:
            self.leads = self._elementwise_leads(probe) + self.leads

    def _bisect(self, probe: _Probe, weights: Tensor) -> list[int]:
        """The element to blame for a mismatch, found by halving the outputs. Calls no forward."""
        tangent, outputs = probe.line.tangent(probe.level), weights.nonzero()[:, 0]

        def terms(chosen: Tensor) -> Tensor:
            part = torch.zeros_like(weights).index_put_((chosen,), weights[chosen])
            return self.variable.gradient(part)[probe.line.elements] * tangent

        def error(chosen: Tensor) -> float:
            return float(terms(chosen).sum() - weights[chosen] @ probe.slope[chosen])

        total = error(outputs)
        while len(outputs) > 1:
            first, second = outputs.tensor_split(2)
            part = error(first)
            outputs, total = (
                (first, part) if abs(part) > abs(total - part) else (second, total - part)
            )
        return [int(probe.line.elements[terms(outputs).abs().nan_to_num(0).argmax()])]

    def _elementwise_leads(self, probe: _Probe) -> list[int]:
        """If the function acts element by element, one probe has checked them all: the worst.

        This only proposes an element for a probe of its own, so a wrong guess does no harm.
        """
        if self.subject.size != self.variable.size:
            return []
        elements = probe.line.elements
        analytic = (self.gradient / self.weights)[elements] * probe.line.tangent(probe.level)
        slope, bound = probe.slope[elements], probe.bound[elements]
        excess = (analytic - slope).abs() / (bound + self._allowance(slope, typical(slope)))
        excess = excess.nan_to_num(0)
        return [int(elements[excess.argmax()])] if excess.max() > 1 else []

    def resolved(self) -> bool:
        return any(part.resolution() <= self.precision.target for part in self.parts)

    def probe(self, calls: int) -> None:
        """Spend up to `calls` on probes, the most telling first."""
        size, limit = self.variable.size, self.subject.calls + calls - SAMPLES
        self.probe_direction(aligned=True)
        for element in self._agenda():
            if self.subject.calls > limit or len(self.probed) == size:
                break
            if element is None:
                self.probe_direction(aligned=not self.resolved(), relative=not self.resolved())
            elif element not in self.probed:
                self.probe_element(element)

    def _agenda(self) -> Iterator[int | None]:
        """Elements to probe singly; None for another direction."""
        size = self.variable.size
        broken = (self.variable.values.isfinite() & ~self.regular).nonzero()[:, 0]
        yield from broken[:1].tolist()
        yield from (size - 1, 0)
        if not self.resolved():
            yield None
        yield from self.leads[:2]
        yield from broken[-1:].tolist()
        yield None
        yield from self.leads[:2]
        yield int(self.gradient.abs().nan_to_num(0, 0).argmax())
        yield max(size - 2, 0)
        if self.shape:
            yield self.shape[-1] - 1
        yield from torch.randperm(size, generator=self.generator, device="cpu")[
            :_RANDOM_ELEMENTS
        ].tolist()

    def _source(self, table: Comparisons, row: int) -> tuple[_Source, float]:
        """A row's source, and the weight that its values were divided by."""
        if self.jacobian_levels is None or row in self.sources:
            source = self.sources[row]
            return replace(source, weights=source.weights.double()), 1.0
        output, line = int(table.output[row]), self.variable.axis(int(table.element[row]))
        level, weights = int(self.jacobian_levels[row]), self._one_hot(output)
        source = _Source(line, level, weights, line.one_sided(line.sample(), level, weights))
        return source, float(self.weights[output])

    def _confirmed(self, table: Comparisons, row: int, margin: float) -> bool:
        analytic, expected = float(table.analytic[row]), float(table.expected[row])
        if not math.isfinite(analytic):
            return True
        source, weight = self._source(table, row)
        # Close-set jumps add up to a trend that is no derivative. Between them the backward holds.
        slopes, errors = source.one_sided[0] / weight, source.one_sided[1] / abs(weight)
        off_trend = (slopes - expected).abs() > table.bound[row] + 2 * errors
        if (off_trend & ((slopes - analytic).abs() <= errors)).any():
            self.has_jumps = True
            return False
        if self.has_jumps and table.element[row] == MANY:
            return False
        mean, doubt, noise = source.line.review(source.level, source.weights, analytic * weight)
        bound = max(margin * float(table.bound[row]), noise / abs(weight))
        if abs(analytic - expected) <= bound:
            return False
        return abs(mean / weight - expected) > bound + doubt / abs(weight)

    def _ignores_grad_output(self) -> bool:
        other = self.variable.gradient(-self.weights / 2)
        return bool(self.gradient.any()) and torch.equal(other, self.gradient)

    def _mismatch(self, table: Comparisons, row: int) -> Mismatch:
        element, output = int(table.element[row]), int(table.output[row])
        source, divided = self._source(table, row)
        # One output's derivative is shown without the weight that it was taken with.
        weight = 1.0 if output == MANY else float(source.weights[output]) / divided
        pattern = table.pattern(self.shape) if self.connected else "no gradient"
        if self._ignores_grad_output():
            pattern = "ignores grad_output"
        return Mismatch(
            self.name,
            None if element == MANY else unravel(element, self.shape),
            None if output == MANY else self.subject.locate(output),
            float(table.analytic[row]) / weight + 0.0,
            float(table.expected[row]) / weight + 0.0,
            float(table.bound[row]) / abs(weight),
            pattern,
        )

    def _vanishes(self) -> bool:
        """Whether there is evidence that the true gradient is zero, and the backward says so."""
        gradient = self.gradient[self.regular]
        if not gradient.any():
            return 2 * self.tally["still"] >= self.tally["moved"]
        # Terms that cancel leave rounding noise, which does not scale with grad_output.
        again = self.variable.gradient(self.weights * 0.6875)[self.regular] / 0.6875
        is_noise = bool((again - gradient).norm() > gradient.norm() / 4)
        is_noise &= not self._ignores_grad_output()
        return is_noise and 2 * self.tally["quiet"] >= self.tally["moved"]

    def conclude(self, reviews: int) -> Check:
        nothing = self.weights.new_zeros(1)
        self.parts = self.parts or [
            Comparisons(nothing.long(), nothing.long(), nothing, nothing, nothing + math.inf)
        ]
        table = Comparisons.cat(self.parts)
        staircase = 2 * self.tally["stepped"] > self.tally["moved"]
        if staircase and self.connected and not self.gradient.any():
            # The other outputs are the same staircase, with treads too narrow to see.
            table.bound.masked_fill_(table.excess() > 1, math.inf)

        excess = table.excess()
        suspects = (excess > 1).nonzero()[:, 0]
        suspects = suspects[excess[suspects].argsort(descending=True, stable=True)]
        # Single elements go first, since they say where; but the worst sum is always heard.
        single = table.element[suspects] != MANY
        singles, sums = suspects[single].tolist(), suspects[~single].tolist()
        queue = [*singles[:1], *sums[:1], *singles[1:], *sums[1:]]
        # Among thousands of rows a few will meet unusual noise, so a rare mismatch must be plain.
        informative = int((table.expected.abs() > table.bound).sum())
        margin = 1.0 if 10 * len(queue) > informative else 2.5
        mismatch = None
        for row in queue[:reviews]:
            if self._confirmed(table, row, margin):
                mismatch = self._mismatch(table, row)
                break
            table.bound[row] = math.inf
            if table.element[row] != MANY:
                self.rough_elements.add(int(table.element[row]))

        target, resolution = self.precision.target, table.resolution()
        sharp = table.resolutions() <= target
        lost = self.rough_elements - set(table.element[sharp].tolist())
        verdict: Verdict = "inconclusive"
        if mismatch is not None:
            verdict, reason = "fail", "the backward differs from finite differences"
            if not self.connected:
                reason = "it moves the result but gets no gradient"
            elif not math.isfinite(mismatch.analytic):
                reason = "the gradient is non-finite where the function is smooth"
        elif len(queue) > reviews:
            reason = f"{len(queue)} values disagree, but the function is too irregular to be sure"
        elif 2 * len(lost) > len(self.probed):
            reason = "most points lie at a kink, a jump or an edge of the domain"
        elif resolution <= target:
            verdict, reason = "pass", ""
        elif self._vanishes():
            verdict, reason, resolution = "pass", "the gradient is zero, as it should be", 0.0
        else:
            reason = unresolved(resolution, target)

        shown = [table.analytic, table.expected, table.bound]
        if self.jacobian_levels is not None:
            shape = (self.subject.size, *self.shape)
            shown = [column[: len(self.jacobian_levels)].view(shape) for column in shown]
        return Check(
            name=self.name,
            verdict=verdict,
            method="probes" if self.jacobian_levels is None else "jacobian",
            reason=reason,
            resolution=resolution,
            target=target,
            elements=self.variable.size,
            checked=len(self.probed),
            resolved=table.count(sharp),
            set_aside=len(self.rough_elements) + self.rough_outputs,
            analytic=shown[0],
            expected=shown[1],
            bound=shown[2],
            mismatch=mismatch,
        )


def _jacobians(subject: Subject, weights: Tensor) -> dict[str, Tensor]:
    """Each tensor's Jacobian `[outputs, elements]` according to the backward."""
    sizes = [subject.call.tensors[slot].numel() for slot in subject.slots]
    jacobians = [weights.new_zeros(subject.size, size) for size in sizes]
    for output, row in enumerate(torch.diag(weights)):
        gradients = subject.base.backward(row, subject.slots)
        for jacobian, gradient in zip(jacobians, gradients, strict=True):
            if gradient is not None:
                jacobian[output] = gradient
    return {
        subject.call.names[slot]: jacobian / weights[:, None]
        for slot, jacobian in zip(subject.slots, jacobians, strict=True)
    }


def check_numerically(subject: Subject, generator: torch.Generator) -> list[Check]:
    """One check for each tensor that requires grad."""
    tensors, names = subject.call.tensors, subject.call.names
    total = sum(tensors[slot].numel() for slot in subject.slots)
    weights = random_weights(subject.size, generator)
    checks = {}

    if total <= _JACOBIAN_INPUTS and subject.size <= _JACOBIAN_OUTPUTS:
        jacobians = _jacobians(subject, weights)
        shapes = {names[slot]: tensors[slot].shape for slot in subject.slots}
        for slot in subject.slots:
            examination = _Examination(subject, slot, weights, generator)
            examination.compare_jacobian(jacobians, shapes)
            # Rows of the Jacobian never give the backward two non-zero grad_outputs at once.
            examination.probe_direction(aligned=True)
            if not examination.resolved():
                examination.probe_direction(aligned=True, relative=True)
            checks[slot] = examination.conclude(reviews=64)
        return list(checks.values())

    large = max(total, subject.size) >= _LARGE
    reviews = 2 if large else 8
    # Each tensor needs a direction, its first element and its last. Five such fit in 500 calls.
    count = len(subject.slots)
    budget = (_LARGE_CALLS if large else _CALLS) * max(1.0, count / (5 if large else 10))
    by_size = sorted(subject.slots, key=lambda slot: tensors[slot].numel())
    for done, slot in enumerate(by_size):
        share = int(budget - subject.calls) // (count - done)
        limit = subject.calls + share
        examination = _Examination(subject, slot, weights, generator)
        examination.probe(share - reviews * REVIEW_CALLS)
        checks[slot] = examination.conclude((limit - subject.calls) // REVIEW_CALLS)
    return [checks[slot] for slot in subject.slots]
