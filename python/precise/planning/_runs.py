"""Running copies of the user's model on the batches."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.batches import arguments, call
from .._core.nested import map_tensors, tensors_in
from .._core.trial import Trial
from .._trace import in_float32, is_narrow
from ._apply import cast, remove_rules, tensors_of
from ._metrics import Metric, is_sound
from ._ops import widen

_COPIED_AT_ONCE = 2**20


def twin(model: nn.Module) -> nn.Module:
    """A copy of `model` that can be cast and hooked. Its tensors share the model's memory."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        attributes = [v for v in vars(module).values() if isinstance(v, Tensor)]
        for tensor in (*module.parameters(False), *module.buffers(False), *attributes):
            if id(tensor) not in memo:
                alias = tensor.detach()
                if isinstance(tensor, nn.Parameter):
                    alias = nn.Parameter(alias, requires_grad=False)
                vars(alias).update(vars(tensor))
                memo[id(tensor)] = alias
    try:
        copied = copy.deepcopy(model, memo)
    except Exception as error:
        raise TypeError(
            f"plan: it works on copies of the model, but copy.deepcopy fails on it: {error}"
        ) from error
    remove_rules(copied)
    return copied


class Runs:
    """The model, its batches and the metric."""

    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Any],
        dtype: torch.dtype,
        metric: Metric,
        tick: Callable[[], object],
    ) -> None:
        self.model, self.batches, self.dtype, self.metric = model, batches, dtype, metric
        self._tick = tick
        self._wide = twin(model)
        self._has_narrow = any(is_narrow(t.dtype) for t in tensors_of(model).values())
        self._first: list[Any] = []

    @contextlib.contextmanager
    def trial(self, model: nn.Module, grad: bool = False) -> Iterator[None]:
        """For one run. Every run starts from the same state and draws the same random numbers."""
        with Trial(model, grad=grad, copy_bytes=_COPIED_AT_ONCE):
            yield
        self._tick()

    def float32(self) -> contextlib.AbstractContextManager[None]:
        return in_float32() if self._has_narrow else contextlib.nullcontext()

    def run_wide(self, batch: Any) -> Any:
        with self.trial(self._wide), self.float32():
            return self._detached(call(self._wide, map_tensors(widen, batch)), self._wide)

    def reference(self, index: int) -> Any:
        """Only the first is kept: those of all batches could outweigh the model."""
        if index == 0 and not self._first:
            self._first.append(self.run_wide(self.batches[0]))
        return self.run_wide(self.batches[index]) if index else self._first[0]

    def forget_reference(self) -> None:
        self._first.clear()

    def run(self, model: nn.Module, batch: Any) -> Any:
        with self.trial(model):
            return self._detached(call(model, batch), model)

    def error(self, model: nn.Module, convert: Callable[[Tensor], Tensor] | None = None) -> float:
        """Over all batches. It is infinite if the output is not finite where the reference is."""
        total = weight = 0.0
        for index, batch in enumerate(self.batches):
            reference = self.reference(index)
            try:
                output = self.run(model, map_tensors(convert, batch) if convert else batch)
            except Exception as error:
                raise Crash(error) from error
            if is_sound(output, reference):
                sums = self.metric.sums(output, reference)
                total, weight = total + sums[0], weight + sums[1]
            else:
                total = math.inf
            del reference, output  # Or two batches' outputs would be held at once.
        figure = self.metric.figure(total, weight) if math.isfinite(total) else math.inf
        return math.inf if math.isnan(figure) else figure

    def cast_error(self) -> float:
        """The error of the plain cast of the model and its inputs, which may not even run."""
        model = twin(self.model)
        cast(model, self.dtype)
        try:
            return self.error(model, lambda t: t.to(self.dtype) if t.is_floating_point() else t)
        except Crash:
            return math.inf

    def arguments(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return arguments(self.model, batch)

    @staticmethod
    def _detached(output: Any, model: nn.Module) -> Any:
        """An output may be one of the model's buffers, which is about to be put back."""
        held = {id(tensor) for tensor in tensors_of(model).values()}
        if not any(id(tensor) in held for tensor in tensors_in(output)):
            return output
        return map_tensors(torch.clone, output)


class Crash(Exception):
    """A 16-bit version of the model raised an exception, which is the argument."""
