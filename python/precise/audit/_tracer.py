"""Watching a model run: module hooks say where we are, and two modes say what happens there."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from .._core import autocast
from .._core.nested import tensors_in
from .._core.tensors import dtype_name, is_plain
from .._trace import (
    Call,
    FunctionInterceptor,
    Health,
    Held,
    Interceptor,
    Inventory,
    Measurement,
    Replay,
    Rounding,
    choice_of,
    health,
    is_inexact,
    is_narrow,
    numeric,
    own_tensors,
    source_line,
    watch_modules,
)
from . import _autocast, _findings
from ._backward import Backward
from ._constants import Constants
from ._failures import Failure
from ._findings import Finding
from ._judge import Judge
from ._provenance import Provenance
from ._records import Cast, Row
from ._sites import Site, Sites
from ._subject import Subject
from ._updates import Updates

_EXPLICIT_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cast"}
# An infinite operand of these is a bound that nothing reaches.
_BOUNDS = ("clamp", "max", "min", "lt", "le", "gt", "ge", "where", "bucketize", "searchsorted")


@dataclasses.dataclass
class _Frame:
    """One call of one module."""

    module: nn.Module
    row: Row
    tensors: list[Tensor]  # Its arguments and its own tensors.
    replay: Replay
    provenance: Provenance
    updates: Updates
    # Indices that came with values, as from `max`. They count only once something uses them.
    unused: WeakKeyDictionary[UntypedStorage, tuple[Measurement, int, str]]


class Tracer:
    """Runs a model once.

    Attributes:
        rows: One for each module that ran.
        findings: All but those of `judge` and `failure`.
        failure: What the model raised, or None.
        used: The held tensors that reached an op.
        errors: For each tensor that was handed on, the relative error that its module and each
            rounded held tensor gave it, by their names.
        float16_ops: The ops that had float16 results.
        has_narrowed: Whether any op had a 16-bit operand or result.
        chooses_for_others: The modules that make integers of what another module has rounded.
    """

    def __init__(
        self,
        subject: Subject,
        inventory: Inventory,
        constants: Constants,
        on_draw: Callable[[Call, Any], None],
    ) -> None:
        self.rows: dict[nn.Module, Row] = {}
        self.findings: list[Finding] = []
        self.failure: Failure | None = None
        self.used: set[Held] = set()
        self.errors: dict[Site, dict[str, float]] = {}
        self.float16_ops: set[Site] = set()
        self.has_narrowed = False
        self.chooses_for_others: set[str] = set()
        self.judge = Judge(constants)
        self._subject, self._model, self._inventory = subject, subject.model, inventory
        self._on_draw = on_draw
        self._backward = Backward() if subject.backward else None
        self._names = {module: name for name, module in self._model.named_modules()}
        self._frames: list[_Frame] = []
        self._last_returned: list[Replay] = []
        self._sites = Sites()
        self._callers_autocast = autocast.enabled()
        self._models_devices = autocast.device_types(held.tensor for held in inventory.all)
        self._casts_are_automatic = False
        self._wrong_device_seen = False
        # The run bypasses autocast's cache. These say what a run with it would find there.
        self._cached: set[Held] = set()
        self._outdated: set[Held] = set()

    def forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The model's output, or None with `failure` set."""
        self.judge.inputs_are_broken = health(tensors_in((args, kwargs))) == Health.BROKEN
        output = None
        with watch_modules(self._model, self._enter, self._leave, self._fail):
            scripted = isinstance(self._model, torch.jit.ScriptModule)
            if scripted:
                self._enter(self._model, args, kwargs)
            try:
                with FunctionInterceptor(self._on_function), Interceptor(self._on_op):
                    output = self._model(*args, **kwargs)
            except Exception as error:
                self._failure_of(error)
            else:
                self.failure = None  # The model has dealt with whatever was raised in it.
                if scripted:
                    self._leave(self._model, output)
        self._frames, self._last_returned = [], []
        return output

    def backward(self, roots: list[Tensor], leaves: list[Tensor]) -> list[Tensor | None] | None:
        """The gradients of `leaves`, or None with `failure` set."""
        assert self._backward is not None
        backward, self._backward = self._backward, None  # Its nodes hold the graph.
        try:
            with Interceptor(functools.partial(self._on_backward_op, backward)):
                gradients = backward.run(roots, leaves)
        except Exception as error:
            failure = self._failure_of(error)
            failure.where, failure.in_backward = backward.running, True
            return None
        self.failure = None
        if not (self.judge.has_broken or self.judge.inputs_are_broken):
            self.findings += [backward.non_finite] if backward.non_finite else backward.drift()
        return gradients

    # Modules.

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module not in self.rows:
            self.rows[module] = Row(self._names[module], type(module).__name__)
        self._subject.on_module()
        row, inputs = self.rows[module], tensors_in((args, kwargs))
        held = [tensor for _, tensor, _ in own_tensors(module)]
        row.calls += 1
        row.inputs, row.held = _with_dtypes(row.inputs, inputs), _with_dtypes(row.held, held)
        self._check_autocast_device(row.name, [*inputs, *held])

        constants = self.judge.constants
        replay = Replay(self._inventory.find, constants.suspects, constants.cast_to)
        if self._frames:
            self._hand_on(inputs, replay, returning=False)
        provenance = Provenance(self._inventory, replay.exact)
        updates = Updates(module, row.name, self._inventory)
        self._frames.append(
            _Frame(module, row, [*inputs, *held], replay, provenance, updates, WeakKeyDictionary())
        )

    def _leave(self, module: nn.Module, output: Any) -> None:
        row, outputs = self._frames[-1].row, tensors_in(output)
        row.outputs = _with_dtypes(row.outputs, outputs)
        caller = self._frames[-2].replay if len(self._frames) > 1 else None
        self._hand_on(outputs, caller, returning=True)
        frame = self._frames.pop()
        if frame.replay.knows(outputs):
            self._last_returned = [frame.replay]
        for held, share in frame.updates.lost(frame.replay, frame.provenance):
            self.judge.update(held, share)

    def _fail(self, module: nn.Module, error: Exception) -> None:
        failure, frame = self._failure_of(error), self._frames.pop()
        if failure.where is None:
            failure.where = frame.row.name
            if not failure.ops and "dtype" in str(error):  # The module's own check, as in RNNs.
                floating = list(filter(is_inexact, frame.tensors))
                failure.note_op(f"{frame.row.type}.forward", floating, self._inventory)

    def _failure_of(self, error: Exception) -> Failure:
        if self.failure is None or self.failure.error is not error:
            self.failure = Failure(error)
        return self.failure

    def _hand_on(self, tensors: list[Tensor], receiver: Replay | None, returning: bool) -> None:
        """Judge the tensors that the current module returns, or passes to a child."""
        frame = self._frames[-1]
        row = frame.row
        if self._backward:
            self._backward.claim(tensors, row.name)
        self._use_choices(frame, tensors)
        for tensor in numeric(tensors):
            self.judge.history(row.name, tensor, frame.provenance.history(tensor), returning)
            seen, site = frame.replay.measure(tensor), self._sites.handed_on(row.name)
            if seen.error or not row.skipped:
                row.error = max(row.error or 0.0, seen.error)
            harms = {lane.name: harm for lane, harm in seen.harm.items() if isinstance(lane, Held)}
            if seen.error or harms:
                self.errors[site] = {row.name: seen.error, **harms}
            self.judge.values(row.name, seen, tensor)
            if receiver:
                frame.replay.hand_over(tensor, receiver)

    def _use_choices(self, frame: _Frame, tensors: list[Tensor]) -> None:
        for tensor in filter(is_plain, tensors) if frame.unused else ():
            if choice := frame.unused.pop(tensor.untyped_storage(), None):
                self.judge.choices(frame.row.name, *choice)

    def _check_autocast_device(self, where: str, tensors: list[Tensor]) -> None:
        on, used = autocast.enabled(), autocast.device_types(filter(is_inexact, tensors))
        if not on or not used or any(kind in on | self._callers_autocast for kind in used):
            return
        # A model may keep a part of itself off the accelerator on purpose.
        if not self._wrong_device_seen and not any(kind in on for kind in self._models_devices):
            self.findings.append(_findings.autocast_device(where, on, used))
            self._wrong_device_seen = True

    # Ops.

    def _on_function(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Above autocast: sees which casts were asked for, and errors that precede dispatch."""
        name = getattr(func, "__name__", str(func)).removesuffix(".default")
        operands = tensors_in((args, kwargs))
        under_autocast = _autocast.is_on_for(operands)
        self._casts_are_automatic = under_autocast and name not in _EXPLICIT_CASTS
        try:
            return func(*args, **kwargs)
        except Exception as error:
            failure = self._failure_of(error)
            failure.note_op(name, operands, self._inventory)
            failure.under_autocast = under_autocast
            if self._frames:
                self._check_autocast_device(self._frames[-1].row.name, operands)
            raise

    def _on_op(self, call: Call) -> Any:
        """Below autocast and autograd: sees the operands that kernels get."""
        if not self._frames or call.is_view:
            return self._run(call)
        frame = self._frames[-1]
        held = {h for tensor in call.operands if (h := self._inventory.find(tensor))}
        for unseen in () if call.name.startswith(_BOUNDS) else held - self.used:
            self.judge.held(unseen)
        self.used |= held
        self._use_choices(frame, call.operands)
        frame.updates.before(call)

        excuse = None
        if call.written:
            self._outdated |= self._cached & set(map(self._inventory.find, call.written))
            self._last_returned = []
            for replay in self._replays():
                replay.settle()
                if replay is not frame.replay:
                    replay.forget(call.written)
            excuse = frame.provenance.excuse(call)
            followed = frame.replay.follow(call, None)
            returned = self._run(call)
        else:
            returned = self._run(call)
            followed = frame.replay.follow(call, returned)

        self._on_draw(call, returned)

        if not followed and str(call) not in frame.row.skipped:
            frame.row.skipped += (str(call),)
        results = call.results(returned)
        if not call.name.startswith(("empty", "new_empty")):
            frame.provenance.follow(call, results, excuse)
            self._note_narrowing(frame, call, results)
        if call.is_cast and call.operands[0].dtype != returned.dtype:
            self._note_cast(frame.row, call.operands[0], returned, held)
        if (choice := choice_of(call, returned)) is not None:
            self._note_choice(frame, call, choice)
            if len(results) == 1:
                self._use_choices(frame, results)
        return returned

    def _note_choice(self, frame: _Frame, call: Call, choice: Tensor) -> None:
        """The module that chooses need not be the one that has rounded the values just before."""
        maker = next((r for r in self._replays() if r.knows(call.operands)), frame.replay)
        if seen := maker.measure_choice(call, choice):
            op = f"the conversion to {dtype_name(choice.dtype)}" if call.is_cast else str(call)
            frame.unused[choice.untyped_storage()] = seen, choice.numel(), op
            if maker is not frame.replay:
                self.chooses_for_others.add(frame.row.name)

    def _replays(self) -> list[Replay]:
        """Those of the running modules, innermost first, and of the last to return a result."""
        return [frame.replay for frame in reversed(self._frames)] + self._last_returned

    def _on_backward_op(self, backward: Backward, call: Call) -> Any:
        if call.is_view:
            return self._run(call)
        if call.written:
            backward.follow(call, None)
            return self._run(call)
        returned = self._run(call)
        backward.follow(call, returned)
        return returned

    def _run(self, call: Call) -> Any:
        for tensor in call.written:
            self._subject.trial.before_write(tensor)
        try:
            return call.run()
        except Exception as error:
            self._failure_of(error).note_call(call, self._inventory)
            raise

    def _note_narrowing(self, frame: _Frame, call: Call, results: list[Tensor]) -> None:
        site = self._sites.op(frame.row.name, call)
        was_narrow = any(is_narrow(t.dtype) for t in call.operands)
        narrow = [t for t in numeric(results) if is_narrow(t.dtype)]
        self.has_narrowed |= was_narrow or bool(narrow)
        if narrow and narrow[0].dtype == torch.float16:
            self.float16_ops.add(site)
        is_asked_for = (call.is_cast and not self._casts_are_automatic) or not call.operands
        if narrow and is_asked_for and not was_narrow and (line := source_line()):
            frame.replay.mark(call, narrow[0], Rounding(frame.row.name, line, narrow[0].dtype))

    def _note_cast(self, row: Row, source: Tensor, result: Tensor, held: set[Held]) -> None:
        if not is_inexact(source) and not is_inexact(result):
            return
        automatic = self._casts_are_automatic and is_inexact(source) and is_inexact(result)
        row.casts += collections.Counter([Cast(source.dtype, result.dtype, automatic)])
        if automatic and self._subject.caches and result.element_size() == 2:
            weights = {h for h in held if h.tensor is source and _autocast.is_cacheable(source)}
            self.findings += [_findings.stale_weight(h.name) for h in weights & self._outdated]
            self._cached |= weights


def _with_dtypes(known: tuple[torch.dtype, ...], tensors: list[Tensor]) -> tuple[torch.dtype, ...]:
    return tuple(dict.fromkeys([*known, *(tensor.dtype for tensor in tensors)]))
