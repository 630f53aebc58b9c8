"""The error of the model's output against a float32 run, and where it comes from."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._core.nested import map_tensors, tensors_in
from .._trace import (
    Call,
    Interceptor,
    in_float32,
    is_narrow,
    numeric,
    output_tensors,
    relative_error,
    unobserved,
    watch_modules,
)
from .._trace._sensitivity import sensitivities
from ._ranges import Ranges
from ._records import Source
from ._runs import Run, judged_outputs
from ._sites import INPUTS, Site, Sites
from ._subject import Inputs, Subject, converted

_MOST_SOURCES = 10
# The ranking keeps a run's activations for backward. It is left out where they may be larger.
_MOST_BYTES = 2**31


@dataclasses.dataclass
class Reference:
    """What the float32 run has shown."""

    ranges: Ranges
    error: float | None = None
    bytes: int = 0  # Of all the ops' results.


def reference(subject: Subject, run: Run) -> Reference:
    """Run the model in float32 arithmetic, and compare `run` with that."""
    ops, rows = run.tracer.float16_ops, run.tracer.rows.values()
    uses_float16 = ops or any(torch.float16 in (*row.inputs, *row.held) for row in rows)
    found, sites = Reference(Ranges(ops if uses_float16 else None)), Sites()

    def enter(name: str, caller: str | None, inputs: Inputs) -> None:
        found.ranges.enter(name, tensors_in(inputs))

    def leave(name: str, output: Any) -> None:
        found.ranges.leave(name, tensors_in(output))

    def on_op(name: str, call: Call, returned: Any) -> None:
        results = numeric(call.results(returned))
        found.bytes += sum(result.nbytes for result in results)
        found.ranges.op(sites.op(name, call), call, results)

    with subject.afresh(False, _widened) as inputs:
        output = _run_wide(subject, inputs, enter, leave, on_op, lambda output: output)
        if subject.draws.is_complete and run.outputs and (exact := judged_outputs(output)):
            found.error = _error(run.outputs, exact)
    return found


def sources(
    subject: Subject, errors: Mapping[Site, Mapping[str, float]], found: Reference
) -> tuple[Source, ...]:
    """Weigh the relative `errors` at each site by how much the output depends on that site."""
    if not found.error or not math.isfinite(found.error) or found.bytes > _MOST_BYTES:
        return ()
    sites = Sites()
    watched: dict[Site, tuple[Tensor, None]] = {}
    counted: set[tuple[str, int]] = set()

    def watch(name: str, value: Any) -> Any:
        tracked: dict[int, Tensor] = {}
        for tensor in numeric(tensors_in(value)):
            site = sites.handed_on(name)
            if site in errors and (name, id(tensor)) not in counted and id(tensor) not in tracked:
                # The copy is no leaf, so it may be written to. An expanded mask is left alone.
                if not tensor.requires_grad and 0 not in tensor.stride():
                    tracked[id(tensor)] = tensor.detach().requires_grad_().clone()
                watched[site] = tracked.get(id(tensor), tensor), None
                counted.add((name, id(watched[site][0])))
        return map_tensors(lambda tensor: tracked.get(id(tensor), tensor), value)

    def enter(name: str, caller: str | None, inputs: Inputs) -> Any:
        return watch(INPUTS if caller is None else caller, inputs)

    def weigh(output: Any) -> dict[Site, float]:
        return sensitivities(output_tensors(output), watched, probes=3)

    with subject.afresh(True, _widened) as inputs:
        for parameter in subject.model.parameters():
            if not parameter.is_inference():
                parameter.requires_grad_(False)  # Or products would keep their inputs.
        weights = _run_wide(subject, inputs, enter, watch, lambda *_: None, weigh) or {}
    squares: dict[str, float] = collections.defaultdict(float)
    for site, weight in weights.items():
        for where, error in errors[site].items():
            squares[where] += weight * error**2
    if math.sqrt(sum(squares.values())) < found.error / 8:
        return ()  # The error comes from an overflow or a changed choice, which this cannot see.
    ranked = [Source(where, math.sqrt(square)) for where, square in squares.items() if square > 0]
    return tuple(sorted(ranked, key=lambda source: -source.error)[:_MOST_SOURCES])


def _widened(tensor: Tensor) -> Tensor:
    return converted(tensor, torch.float32) if is_narrow(tensor.dtype) else tensor


def _error(outputs: list[Tensor], references: list[Tensor]) -> float:
    if numeric(outputs) or [t.shape for t in outputs] != [t.shape for t in references]:
        return relative_error(outputs, references)
    wrong = sum(int((a != b).sum()) for a, b in zip(outputs, references, strict=True))
    return wrong / sum(tensor.numel() for tensor in outputs)


def _run_wide(
    subject: Subject,
    inputs: Inputs,
    enter: Callable[[str, str | None, Inputs], Any],
    leave: Callable[[str, Any], Any],
    on_op: Callable[[str, Call, Any], object],
    finish: Callable[[Any], Any],
) -> Any:
    """`finish` of the model's output, or None if the model cannot be run like this."""
    names = {module: name for name, module in subject.model.named_modules()}
    running: list[str] = []
    play = subject.draws.player()

    def on_enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        subject.on_module()
        running.append(names[module])
        return enter(running[-1], running[-2] if len(running) > 1 else None, (args, kwargs))

    def on_leave(module: nn.Module, output: Any) -> Any:
        return leave(running.pop(), output)

    def on_failure(module: nn.Module, error: Exception) -> None:
        running.pop()

    def run(call: Call) -> Any:
        with unobserved():
            for tensor in call.written:
                subject.trial.before_write(tensor)
        returned = call.run()
        if running and not call.is_view:
            with unobserved():
                play(call, returned)
                on_op(running[-1], call, returned)
        return returned

    try:
        with in_float32():
            with Interceptor(run), watch_modules(subject.model, on_enter, on_leave, on_failure):
                output = subject.model(*inputs[0], **inputs[1])
            return finish(output)
    except Exception:  # As from a kernel that takes 16 bits only. The other findings still hold.
        return None
