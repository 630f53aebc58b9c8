"""Watching a model run: module hooks say where we are, and two modes say what happens there."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._trace import (
    Call,
    FunctionInterceptor,
    Health,
    Held,
    Interceptor,
    Inventory,
    Replay,
    health,
    is_inexact,
    numeric,
    own_tensors,
    watch_modules,
)
from ..amp._nested import tensors_in
from ..amp._region import device_types
from . import _autocast, _findings, _limits
from ._backward import Backward
from ._constants import Constants
from ._failures import Failure
from ._findings import Finding
from ._provenance import Provenance
from ._report import Cast, Row
from ._snapshot import Snapshot

_EXPLICIT_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cast"}


@dataclasses.dataclass
class _Frame:
    """One call of one module."""

    module: nn.Module
    row: Row
    tensors: list[Tensor]  # Its arguments and its own tensors.
    replay: Replay
    provenance: Provenance


class Tracer:
    """Runs a model once, and gathers `rows`, `findings` and, if it raises, `failure`."""

    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        snapshot: Snapshot,
        constants: Constants,
        backward: Backward | None,
        on_new_module: Callable[[], object],
    ) -> None:
        self.rows: dict[nn.Module, Row] = {}
        self.findings: list[Finding] = []
        self.failure: Failure | None = None
        self.used: set[Held] = set()
        self._model, self._inventory, self._snapshot = model, inventory, snapshot
        self._constants, self._backward, self._on_new_module = constants, backward, on_new_module
        self._names = {module: name for name, module in model.named_modules()}
        self._frames: list[_Frame] = []
        self._callers_autocast = _autocast.enabled()
        self._casts_are_automatic = False
        self._inputs_are_broken = False
        self._non_finite_seen = False
        self._drift: dict[str, tuple[float, torch.dtype]] = {}
        # The run bypasses autocast's cache. These say what a run with it would find there.
        self._caches = _autocast.in_region() and torch.is_autocast_cache_enabled()
        self._cached: set[Held] = set()
        self._outdated: set[Held] = set()

    def forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The model's output, or None with `failure` set."""
        self._inputs_are_broken = health(tensors_in((args, kwargs))) == Health.BROKEN
        output = None
        with (
            _autocast.cache_bypassed(),
            watch_modules(self._model, self._enter, self._leave, self._fail),
        ):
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
        self._frames.clear()
        worst_first = sorted(self._drift.items(), key=lambda item: -item[1][0])
        self.findings += [_findings.drift(where, *seen) for where, seen in worst_first]
        return output

    def backward(self, roots: list[Tensor], leaves: list[Tensor]) -> list[Tensor | None] | None:
        """The gradients of `leaves`, or None with `failure` set."""
        assert self._backward is not None
        try:
            with _autocast.cache_bypassed(), Interceptor(self._on_op):
                gradients = self._backward.run(roots, leaves)
        except Exception as error:
            failure = self._failure_of(error)
            failure.where, failure.in_backward = self._backward.running, True
            return None
        self.failure = None
        if self._backward.non_finite and not (self._non_finite_seen or self._inputs_are_broken):
            self.findings.append(self._backward.non_finite)
        return gradients

    # Modules.

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module not in self.rows:
            self.rows[module] = Row(self._names[module], type(module).__name__)
            self._on_new_module()
        row, inputs = self.rows[module], tensors_in((args, kwargs))
        held = [tensor for _, tensor, _ in own_tensors(module)]
        row.calls += 1
        row.inputs, row.held = _with_dtypes(row.inputs, inputs), _with_dtypes(row.held, held)
        self._check_autocast_device(row.name, [*inputs, *held])

        constants = self._constants
        replay = Replay(self._inventory.find, constants.suspects, constants.cast_to)
        if self._frames:
            self._hand_on(inputs, replay, returning=False)
        provenance = Provenance(self._inventory)
        self._frames.append(_Frame(module, row, [*inputs, *held], replay, provenance))

    def _leave(self, module: nn.Module, output: Any) -> None:
        row, outputs = self._frames[-1].row, tensors_in(output)
        row.outputs = _with_dtypes(row.outputs, outputs)
        caller = self._frames[-2].replay if len(self._frames) > 1 else None
        self._hand_on(outputs, caller, returning=True)
        self._frames.pop()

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
        for tensor in numeric(tensors):
            history = frame.provenance.history(tensor)
            if history.promotion and tensor.element_size() > 2:
                self.findings.append(_findings.promotion(row.name, history.promotion))
            if not self._non_finite_seen and (history.breakage or returning):
                found = health([tensor])
                if history.breakage:  # -inf on its way to a child is taken for a mask.
                    self._non_finite_seen = found >= (Health.MASKED if returning else Health.BROKEN)
                else:  # From a kernel that the dispatcher does not see.
                    self._non_finite_seen = found == Health.BROKEN and not self._inputs_are_broken
                if self._non_finite_seen:
                    self.findings.append(_findings.non_finite(row.name, history.breakage))

            seen = frame.replay.measure(tensor)
            if seen.error or not row.skipped:
                row.error = max(row.error or 0.0, seen.error)
            if seen.error > _limits.drift(tensor, seen.coarsest) and not self._non_finite_seen:
                worst = self._drift.get(row.name, (0.0,))[0]
                if seen.error > worst:
                    self._drift[row.name] = (seen.error, seen.coarsest)
            self._constants.judge(tensor, seen.harm, row.name)
            if receiver:
                frame.replay.hand_over(tensor, receiver)

    def _check_autocast_device(self, where: str, tensors: list[Tensor]) -> None:
        on, used = _autocast.enabled(), device_types(filter(is_inexact, tensors))
        if not on or not used or any(kind in on | self._callers_autocast for kind in used):
            return
        # A model may keep a part of itself off the accelerator on purpose.
        elsewhere = device_types(held.tensor for held in self._inventory.all)
        known = any(finding.code == "autocast-device" for finding in self.findings)
        if not known and not any(kind in on for kind in elsewhere):
            self.findings.append(_findings.autocast_device(where, on, used))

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
        for tensor in call.written:
            self._snapshot.before_write(tensor)
        if not self._frames or call.is_view:
            return self._run(call)
        frame = self._frames[-1]
        held = {h for tensor in call.operands if (h := self._inventory.find(tensor))}
        self.used |= held

        excuse = None
        if call.written:
            self._outdated |= self._cached & set(map(self._inventory.find, call.written))
            for other in self._frames:
                other.replay.settle()
                if other is not frame:
                    other.replay.forget(call.written)
            excuse = frame.provenance.excuse(call)
            followed = frame.replay.follow(call, None)
            returned = self._run(call)
        else:
            returned = self._run(call)
            followed = frame.replay.follow(call, returned)

        if not followed and str(call) not in frame.row.skipped:
            frame.row.skipped += (str(call),)
        if not call.name.startswith(("empty", "new_empty")):
            frame.provenance.follow(call, call.results(returned), excuse)
        if call.is_cast and call.operands[0].dtype != returned.dtype:
            self._note_cast(frame.row, call.operands[0], returned, held)
        return returned

    def _run(self, call: Call) -> Any:
        try:
            return call.run()
        except Exception as error:
            self._failure_of(error).note_op(str(call), call.operands, self._inventory)
            raise

    def _note_cast(self, row: Row, source: Tensor, result: Tensor, held: set[Held]) -> None:
        if not is_inexact(source) and not is_inexact(result):
            return
        automatic = self._casts_are_automatic and is_inexact(source) and is_inexact(result)
        row.casts += collections.Counter([Cast(source.dtype, result.dtype, automatic)])
        if automatic and self._caches and result.element_size() == 2:
            weights = {h for h in held if h.tensor is source and _autocast.is_cacheable(source)}
            self.findings += [_findings.stale_weight(h.name) for h in weights & self._outdated]
            self._cached |= weights


def _with_dtypes(known: tuple[torch.dtype, ...], tensors: list[Tensor]) -> tuple[torch.dtype, ...]:
    return tuple(dict.fromkeys([*known, *(tensor.dtype for tensor in tensors)]))
