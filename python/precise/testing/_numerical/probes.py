"""Comparing the backward with the slopes along a few chosen lines. See Note [The ladder]."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .._comparisons import MANY, Comparisons, rearrangements
from .._precision import typical
from .._subject import random_weights
from .evidence import CHUNK, Evidence, Source
from .ladder import SAMPLES, STILL_LEVEL, Estimator, Slopes, have_moved, still_bound
from .lines import Line

_RANDOM_ELEMENTS = 8
# Enough elements to tell a gradient's typical size.
_SOME = 2**16


@dataclass(frozen=True)
class _Probe:
    """The slopes of every output along one line, at one level."""

    line: Line
    level: int
    samples: Tensor
    moved: Tensor
    slope: Tensor
    bound: Tensor
    # Of the outputs that moved, if any did.
    slopes: Slopes | None = None

    @property
    def rough(self) -> int:
        """How many outputs had to be set aside."""
        return 0 if self.slopes is None else int((self.slopes.rough & ~self.slopes.flat).sum())


class Prober:
    """Adds rows to `evidence`, a line at a time.

    Attributes:
        shares: For each row, what each of the variable's tensors adds to the backward's side.
    """

    def __init__(self, evidence: Evidence, generator: torch.Generator) -> None:
        self.evidence, self.variable = evidence, evidence.variable
        self.shares: list[Tensor] = []
        self._generator = generator
        self._leads: list[int] = []

    def spend(self, limit: int) -> None:
        """Probe, the most telling first, until the subject has been called `limit` times."""
        evidence = self.evidence
        self.direction(aligned=True)
        for step in self._agenda():
            if evidence.subject.calls + SAMPLES > limit:
                break
            if not isinstance(step, int):
                if len(evidence.probed) < self.variable.size:
                    step()
            elif step not in evidence.probed:
                self.element(step)

    def _agenda(self) -> Iterator[int | Callable[[], None]]:
        """Elements to probe singly, and other probes."""
        evidence, size, shape = self.evidence, self.variable.size, self.variable.shape

        def another_direction() -> None:
            unresolved = not evidence.is_resolved()
            self.direction(aligned=unresolved, relative=unresolved)

        broken = (self.variable.values.isfinite() & ~evidence.regular).nonzero()[:, 0]
        yield from broken[:1].tolist()
        yield size - 1
        yield partial(self.whole, scale=True, shift=True)
        yield 0
        if not evidence.is_resolved():
            yield another_direction
        yield from self._leads[:2]
        yield from broken[-1:].tolist()
        yield another_direction
        yield from self._leads[:2]
        yield partial(self.whole, scale=True)
        yield partial(self.whole, shift=True)
        yield int(evidence.gradient.abs().nan_to_num(0, 0).argmax())
        yield max(size - 2, 0)
        if shape:
            yield shape[-1] - 1
        order = torch.randperm(size, generator=self._generator, device="cpu")
        yield from order[:_RANDOM_ELEMENTS].tolist()

    def element(self, element: int) -> None:
        """Move one element."""
        evidence = self.evidence
        evidence.probed.add(element)
        if not self.variable.values[element].isfinite():
            evidence.rough_elements.add(element)
            return
        probe = self._measure(self.variable.axis(element))
        excused = bool(probe.rough or evidence.may_be_non_finite(probe.slope.abs().max()))
        if probe.rough or (excused and not evidence.regular[element]):
            evidence.rough_elements.add(element)
        if probe.slopes is not None:
            evidence.count(probe.slopes)
            if evidence.gradient[element] != 0:
                evidence.count_trends(probe.slopes.coarse.all()[None])
        usable = probe.bound.isfinite()
        if probe.moved.any():
            usable &= probe.moved
        if probe.slope.any():
            clearest = int((probe.slope.abs() / probe.bound).nan_to_num(0).argmax())
            self._record(probe, evidence.one_hot(clearest), excused=excused)
        if usable.sum() > 1 or not probe.slope.any():
            self._record(probe, evidence.weights * usable, random=True, excused=excused)
        if probe.slope.count_nonzero() > 1:
            self._record(probe, self._aligned(probe), excused=excused)

    def direction(
        self, *, aligned: bool, relative: bool = False, only: Tensor | None = None
    ) -> None:
        """Move all the elements at once, or those that `only` marks.

        Moving each the way that its gradient points makes a reduction's terms add up.
        """
        evidence, variable = self.evidence, self.variable
        signs = random_weights(variable.size, self._generator).sign()
        if aligned:
            fallback = variable.values.sign() if relative else torch.ones_like(signs)
            signs = evidence.gradient.sign().where(evidence.gradient != 0, fallback)
        moving = evidence.regular if only is None else evidence.regular & only
        line = variable.direction(signs.where(moving, 0.0), relative=relative)
        if len(line.elements) < 2:
            return
        probe = self._measure(line)
        if probe.slopes is not None:
            evidence.count(probe.slopes)
        if evidence.jacobian_levels is None:
            evidence.rough_outputs = max(evidence.rough_outputs, probe.rough)
        if relative:  # Its steps can be too short for an output's standing still to mean anything.
            probe.bound.masked_fill_(~probe.moved, math.inf)

        seeks_leads = evidence.jacobian_levels is None and len(variable.slots) == 1
        scattered = random_weights(evidence.subject.size, self._generator) * _sharp(probe)
        for weights, random in ((self._aligned(probe), False), (scattered, True)):
            row = self._record(probe, weights, random=random)
            if seeks_leads and not self._leads and row.excess() > 1:
                self._leads.append(self._bisect(probe, weights))
        if seeks_leads:
            self._leads = self._elementwise_leads(probe) + self._leads

    def whole(self, *, scale: bool = False, shift: bool = False) -> None:
        """Scale the whole tensor, shift it, or both.

        The backward of a normalisation or a softmax has terms that are shared among many elements,
        and are lost in rounding along most lines. Along these they cancel all the rest, so that a
        backward which drops one claims a large slope where there is none.
        """
        evidence = self.evidence
        line = self.variable.whole(evidence.regular, scale=scale, shift=shift)
        if len(line.elements) < 2:
            return
        probe = self._measure(line)
        probe.bound.masked_fill_(~probe.moved, math.inf)
        # No slope says which way the outputs would go without such a term, so these are guesses:
        # outwards, all one way, and as they would if each depended on its own element alone.
        centre = evidence.subject.values
        guesses = [centre.sign()] * scale + [torch.ones_like(centre)] * shift
        if len(centre) == self.variable.size:
            direction = torch.zeros_like(centre).index_put_((line.elements,), line.direction)
            guesses.append((evidence.gradient / evidence.weights * direction).nan_to_num().sign())
        sizes = evidence.weights.abs() * _sharp(probe)
        for signs in guesses:
            self._record(probe, -sizes * signs)

    def _measure(self, line: Line) -> _Probe:
        evidence = self.evidence
        samples, centre, steps = line.sample(), evidence.subject.values, line.steps[:, None]
        moved = have_moved(samples, centre)
        slope, bound = torch.zeros_like(centre), still_bound(centre, steps, evidence.precision)
        outputs = moved.nonzero()[:, 0]
        if not len(outputs):
            return _Probe(line, STILL_LEVEL, samples, moved, slope, bound)

        def estimator(chosen: Tensor) -> Estimator:
            return evidence.estimator(chosen, samples[:, chosen], steps)

        # One level for all, since each level has its own rounded direction.
        if len(outputs) <= CHUNK:
            every = estimator(outputs)
            level = every.common_level()
            slopes = every.slopes(level)
        else:
            some = torch.randint(len(outputs), (CHUNK,), generator=self._generator, device="cpu")
            level = estimator(outputs[some]).common_level()
            slopes = Slopes.cat([estimator(part).slopes(level) for part in outputs.split(CHUNK)])
        # Without the Jacobian it is not known which slope of a staircase the backward took.
        tread = slopes.flat & evidence.connected & (slopes.slope != 0)
        slope[outputs] = slopes.slope.masked_fill(tread, 0.0)
        bound[outputs] = slopes.bound.masked_fill(tread, math.inf)
        if evidence.connected and evidence.gradient[line.elements].any():
            trend = tread & slopes.stepped & ~slopes.still
            slope[outputs[trend]], bound[outputs[trend]] = slopes.slope[trend], slopes.bound[trend]
        return _Probe(line, level, samples, moved, slope, bound, slopes)

    def _aligned(self, probe: _Probe) -> Tensor:
        """Weights under which the clearest slopes add up, so that more outputs see no less."""
        precision = self.evidence.precision
        relative = probe.bound / probe.slope.abs()
        known = relative[probe.moved & relative.isfinite()]
        if not len(known):
            return torch.zeros_like(relative)
        limit = max(float(known.median()), precision.slack)
        if known.min() < precision.target / 4:
            limit = min(limit, precision.target / 2)
        return -self.evidence.weights.abs() * probe.slope.sign() * (relative <= limit)

    def _record(
        self, probe: _Probe, weights: Tensor, *, random: bool = False, excused: bool = True
    ) -> Comparisons:
        """Compare one weighted sum of the outputs' slopes."""
        evidence, variable, line = self.evidence, self.variable, probe.line
        gradient = variable.gradient(weights)
        terms = gradient[line.elements] * line.tangent(probe.level)
        errors = (weights * probe.bound).where(weights != 0, 0.0).abs()
        # With random signs the errors add like a random walk: by Hoeffding's inequality they
        # exceed 6 times their norm with probability 3e-8.
        bound = torch.minimum(errors.sum(), 6 * errors.norm()) if random else errors.sum()
        expected = weights @ probe.slope
        element, undone = line.elements.new_tensor([MANY]), {}
        if len(line.elements) == 1:
            spread = (weights * probe.slope).norm() + typical(evidence.gradient[:_SOME])
            element, name = line.elements, variable.name
            undone = rearrangements({name: gradient}, name, {name: variable.shape})
        else:
            spread = 4 * terms.norm().nan_to_num(0, 0)
        bound += evidence.allowance(expected, spread)
        bound += evidence.precision.subnormal * line.direction.norm()
        if excused and not terms.sum().isfinite():
            bound.fill_(math.inf)

        outputs = weights.nonzero()[:, 0]
        row = Comparisons(
            element,
            outputs if len(outputs) == 1 else outputs.new_tensor([MANY]),
            terms.sum()[None],
            expected[None],
            bound[None],
            {name: values[line.elements] for name, values in undone.items()},
        )
        if row.excess() > 1:
            one_sided = line.one_sided(probe.samples, weights)
            number = sum(len(part.bound) for part in evidence.parts)
            # Weights are multiples of 1/16, so they can be kept in a quarter of the space.
            evidence.sources[number] = Source(line, probe.level, weights.half(), one_sided)
        evidence.propose(float(row.analytic.abs() / row.bound), line, weights)
        evidence.parts.append(row)
        self.shares.append(variable.by_tensor(line.elements, terms))
        return row

    def _bisect(self, probe: _Probe, weights: Tensor) -> int:
        """The element to blame for a mismatch, found by halving the outputs."""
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
        return int(probe.line.elements[terms(outputs).abs().nan_to_num(0).argmax()])

    def _elementwise_leads(self, probe: _Probe) -> list[int]:
        """If the function acts element by element, one probe has checked them all: the worst.

        This only proposes an element for a probe of its own, so a wrong guess does no harm.
        """
        evidence, elements = self.evidence, probe.line.elements
        if evidence.subject.size != self.variable.size:
            return []
        analytic = (evidence.gradient / evidence.weights)[elements]
        analytic = analytic * probe.line.tangent(probe.level)
        slope, bound = probe.slope[elements], probe.bound[elements]
        excess = (analytic - slope).abs() / (bound + evidence.allowance(slope, typical(slope)))
        excess = excess.nan_to_num(0)
        return [int(elements[excess.argmax()])] if excess.max() > 1 else []


def _sharp(probe: _Probe) -> Tensor:
    """The outputs without an unusually wide bound, which would hide an error in all the others."""
    finite = probe.bound.isfinite()
    return finite & (probe.bound <= 16 * typical(probe.bound[finite & probe.moved], math.inf))
