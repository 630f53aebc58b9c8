"""Finding a fix for each finding, and trying it on the model before it is offered.

Note [Ladders]
Findings that one change should cure share a *ladder* of candidates, the cheapest first. All the
ladders' present candidates are applied together, and the model is traced again. A ladder whose
findings are still there, or that has caused a new fault, moves on to its next candidate. So the
number of runs does not grow with the number of findings. A ladder that runs out leaves its findings
with advice in words.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import nn

from .._trace import Held, Inventory, is_narrow
from ._findings import Finding
from ._fixes import Code, Step, pinning, widening
from ._folding import group, lineage, parent, pattern
from ._ranges import CLOSE, Ranges
from ._runs import Run

_ABOUT_MODULES = {"cast", "drift", "non-finite", "overflow", "promotion", "unfit-constant"}
_ABOUT_TENSORS = {"lost-update", "rounded-constant"}
_ABOUT_RANGE = {"non-finite", "overflow", "unfit-constant"}
_SIDE_EFFECTS = {"non-finite", "promotion"}  # Of a fix that changes the dtype of a result.
# What a fault turns into if it is not wholly cured. A traced run sees an overflow only by these.
_EFFECTS = {
    "overflow": ("dtype-mismatch", "non-finite", "drift"),
    "unfit-constant": ("non-finite",),
}
_REPAIRS = 2
_MOST_SIBLINGS = 16  # More are a list of like things, and comparing them all would be quadratic.


@dataclasses.dataclass
class _Ladder:
    findings: list[Finding]
    candidates: Iterator[tuple[Step, ...]]
    steps: tuple[Step, ...] | None = None

    def climb(self) -> None:
        self.steps = next(self.candidates, None)

    @property
    def changes_dtypes(self) -> bool:
        """A plain `widen` is the only step that a module's neighbours do not notice."""
        return any(
            step.function.__name__ == "pin" or "out_dtype" in dict(step.options)
            for step in self.steps or ()
        )


class Remedies:
    """See Note [Ladders].

    Args:
        model: As it was given.
        runs: Those that the findings came from.
        ranges: From the float32 run.
    """

    def __init__(self, model: nn.Module, runs: Sequence[Run], ranges: Ranges) -> None:
        self._module_names = [name for name, _ in model.named_modules(remove_duplicate=False)]
        self._held = {held.name: held for held in Inventory(model).all}
        self._held_by = {
            parent(first.name): [first, *others]
            for first, *others in group(self._held.values(), lambda held: parent(held.name))
        }
        self._runs, self._ranges = runs, ranges.of
        self._called = {row.name for run in runs for row in run.tracer.rows.values()}
        self._callers = {above for name in self._called for above in lineage(name)[1:]}
        self._alike = {pattern(names[0]): names for names in group(sorted(self._called), pattern)}
        self._blamed: list[str] = []  # Modules in which the last attempt caused a new fault.

    def find(
        self, findings: list[Finding], rerun: Callable[[Sequence[Step]], list[Run]] | None
    ) -> list[Finding]:
        """`findings`, with code for a fix where one was found. `rerun` repeats the `runs`."""
        ladders = self._ladders(findings)
        for ladder in ladders:
            ladder.climb()
        while rerun and (live := [ladder for ladder in ladders if ladder.steps]):
            if not (failed := self._attempt(live, rerun)):
                break
            for ladder in failed:
                ladder.climb()

        fixes = {
            (finding.code, finding.where): code
            for ladder in ladders
            if ladder.steps and (code := Code.of(ladder.steps))
            for finding in ladder.findings
        }
        for run in self._runs:
            for where, name in run.tracer.judge.infinite.items():
                fixes["non-finite", where] = Code.of(self._widening([where]), reload=name)
        return [dataclasses.replace(f, fix=fixes.get((f.code, f.where), f.fix)) for f in findings]

    def _attempt(
        self, ladders: list[_Ladder], rerun: Callable[[Sequence[Step]], list[Run]]
    ) -> list[_Ladder]:
        """The ladders whose candidates do not work."""
        self._blamed = []
        try:
            runs = rerun(list(dict.fromkeys(s for ladder in ladders for s in ladder.steps or ())))
        except (TypeError, ValueError, RuntimeError):  # `pin` or `widen` has refused the model.
            return ladders
        known = {(f.code, f.where) for run in self._runs for f in run.findings}
        left = {(f.code, f.where) for run in runs for f in run.findings}
        raised = [
            now.failure.where or ""
            for before, now in zip(self._runs, runs, strict=True)
            if now.failure and not (before.failure and before.failure.where == now.failure.where)
        ]
        self._blamed = raised + [where for code, where in left - known if code in _SIDE_EFFECTS]

        def persists(finding: Finding) -> bool:
            codes = _EFFECTS.get(finding.code, ())
            return any((code, finding.where) in left for code in (finding.code, *codes))

        failed = [ladder for ladder in ladders if any(map(persists, ladder.findings))]
        suspects = [ladder for ladder in ladders if ladder.changes_dtypes and self._blamed]
        # Pins are the likelier cause, and what replaces them is harmless.
        pins = [s for s in suspects if s.findings[0].code in _ABOUT_TENSORS]
        return pins or suspects or failed or (ladders if raised else [])

    def _ladders(self, findings: list[Finding]) -> list[_Ladder]:
        hopeless = {where for run in self._runs for where in run.tracer.judge.hopeless}
        has_narrowed = any(run.tracer.has_narrowed for run in self._runs)
        about_tensors: list[Finding] = []
        about_modules: list[Finding] = []
        overflowing: list[Finding] = []
        for finding in findings:
            seen = self._ranges[finding.where]
            if finding.code == "non-finite" and (finding.where in hopeless or not has_narrowed):
                continue
            if finding.code in _ABOUT_TENSORS and "precise.optim" not in finding.fix:
                about_tensors.append(finding)
            elif finding.code in _ABOUT_MODULES and not seen.is_broken:
                is_large = max(seen.own, seen.inputs) > CLOSE
                (overflowing if is_large else about_modules).append(finding)

        def alike(findings: list[Finding]) -> list[list[Finding]]:
            return group(findings, lambda finding: (finding.code, pattern(finding.where)))

        ladders = [_Ladder(same, self._for_tensors(same)) for same in alike(about_tensors)]
        ladders += [_Ladder(same, self._for_modules(same)) for same in alike(about_modules)]
        return [*ladders, _Ladder(overflowing, self._for_overflow())] if overflowing else ladders

    def _for_tensors(self, findings: list[Finding]) -> Iterator[tuple[Step, ...]]:
        """A pin; then, as the tensors' own ops may refuse mixed dtypes, their modules."""
        tensors = [self._held[f.where] for f in findings if f.where in self._held]
        if not tensors or not all(held.registered for held in tensors):
            return
        owners = [parent(held.name) for held in tensors]
        if all(self._ranges[owner].own <= CLOSE for owner in owners):
            names = [other.name for held in tensors for other in self._copies_of(held)]
            dtype = tensors[0].tensor.dtype
            if not is_narrow(dtype):
                yield (pinning(names, list(self._held), None),)
            else:  # pin refuses 16 bits unless it is told.
                is_update = findings[0].code == "lost-update"
                yield (pinning(names, list(self._held), torch.float32 if is_update else dtype),)
            yield self._widening(owners)
            yield self._widening(map(parent, owners))
        else:
            yield from self._for_overflow(owners)

    def _for_modules(self, findings: list[Finding]) -> Iterator[tuple[Step, ...]]:
        names = [finding.where for finding in findings]
        in_float32 = {name for run in self._runs for name in run.tracer.judge.drifts_in_float32}
        if in_float32.issuperset(names) and findings[0].code == "drift":
            yield self._widening(names, dtype=torch.float64)
            return
        yield self._widening(names)
        if any(run.tracer.chooses_for_others.intersection(names) for run in self._runs):
            yield self._widening(map(parent, names))
        if findings[0].code in _ABOUT_RANGE:  # The result itself may not fit.
            yield from self._with_repairs([], names)

    def _for_overflow(self, also: Sequence[str] = ()) -> Iterator[tuple[Step, ...]]:
        """Keep large values in float32, from where they are made to where they shrink."""
        narrow, wide, large = list(also), [], list(also)
        for name, seen in self._ranges.items():
            if name not in self._called or max(seen.inputs, seen.own, seen.outputs) <= CLOSE:
                continue
            large.append(name)
            has_tensors = name in self._held_by and name not in self._callers
            if seen.outputs > CLOSE:
                # A sum in a container is float32 as soon as one of its terms is.
                if name not in self._callers and (seen.own or has_tensors):
                    wide.append(name)
            elif seen.grows or has_tensors:
                narrow.append(name)
        if narrow or wide:
            yield from self._with_repairs(narrow, wide)
        enclosing = {self._enclosing(name) for name in large}
        is_large = "" in enclosing and self._ranges[""].outputs > CLOSE
        yield (
            self._widening([""], out_dtype=torch.float32) if is_large else self._widening(enclosing)
        )

    def _with_repairs(self, narrow: list[str], wide: list[str]) -> Iterator[tuple[Step, ...]]:
        """Widen both lists, and then what cannot take the float32 results of `wide`."""
        for _ in range(_REPAIRS + 1):
            stays_wide = set(wide)
            yield (
                *self._widening(wide, out_dtype=torch.float32),
                *self._widening(name for name in narrow if name not in stays_wide),
            )
            alike = [name for where in self._blamed for name in self._alike.get(pattern(where), ())]
            if not (more := set(alike) - {*narrow, *wide}):
                return
            wide = wide + sorted(name for name in more if self._ranges[name].outputs > CLOSE)
            narrow = narrow + sorted(more)

    def _enclosing(self, name: str) -> str:
        """The smallest module around `name` whose inputs and outputs fit, or else the model."""
        for above in lineage(name):
            seen = self._ranges[above]
            if above in self._called and max(seen.inputs, seen.outputs) <= CLOSE:
                return above
        return ""

    def _widening(self, names: Iterable[str], **options: torch.dtype) -> tuple[Step, ...]:
        # A container such as ParameterList is never called, and belongs to the module that is.
        chosen = dict.fromkeys(
            next((above for above in lineage(name) if above in self._called), "") for name in names
        )
        outermost = [name for name in chosen if not any(a in chosen for a in lineage(name)[1:])]
        return (widening(outermost, self._module_names, **options),) if outermost else ()

    def _copies_of(self, held: Held) -> list[Held]:
        """It, and the buffers beside it with the same values, like Llama's `original_inv_freq`."""
        tensor, siblings = held.tensor, self._held_by[parent(held.name)]
        return [held] + [
            other
            for other in (siblings if len(siblings) <= _MOST_SIBLINGS else ())
            if other.registered
            and (other.tensor.dtype, other.tensor.device) == (tensor.dtype, tensor.device)
            and other.tensor.layout == tensor.layout
            and torch.equal(other.tensor, tensor)
        ]
