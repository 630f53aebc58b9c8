"""One traced run of the model: as it was given or after a cast, and with or without fixes."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.batches import copy_inputs
from .._core.nested import tensors_in
from .._core.tensors import is_plain
from .._trace import Held, Inventory, is_inexact, is_narrow, numeric, output_tensors, relative_error
from ..pinning import _lost_pins
from . import _findings, _limits, _optimizer
from ._backward import is_loss, roots_of
from ._constants import Constants
from ._failures import Failure
from ._findings import Finding
from ._fixes import Step
from ._ranges import magnitude
from ._sites import INPUTS
from ._subject import Subject, converted
from ._tracer import Tracer


@dataclasses.dataclass
class Run:
    tracer: Tracer
    findings: list[Finding]
    outputs: list[Tensor]  # See `judged_outputs`.
    lost_updates: dict[str, float] | None

    @property
    def failure(self) -> Failure | None:
        return self.tracer.failure


def as_given(
    subject: Subject,
    steps: Sequence[Step] = (),
    *,
    is_first: bool = False,
    lanes_for: torch.dtype | None = None,
) -> Run:
    """With `lanes_for`, it also finds the held tensors that a cast to that dtype must not round."""
    return _run(subject, steps, None, 0, is_first, lanes_for)


def after_cast(subject: Subject, dtype: torch.dtype, steps: Sequence[Step] = ()) -> Run:
    """Vectors among the inputs, such as timesteps, stay wide unless the model then fails."""
    run = _run(subject, steps, dtype, 2)
    has_vectors = any(t.ndim < 2 and t.is_floating_point() for t in tensors_in(subject.inputs))
    return _run(subject, steps, dtype, 0) if run.failure and has_vectors else run


def judged_outputs(output: Any) -> list[Tensor]:
    """The `output_tensors`, or if there are none, the integers and booleans."""
    return output_tensors(output) or [t for t in tensors_in(output) if _is_discrete(t)]


def lost_pins(model: nn.Module) -> list[Finding]:
    return [_findings.pin_lost(name, *dtypes) for name, dtypes in _lost_pins(model).items()]


def _is_discrete(tensor: Tensor) -> bool:
    return is_plain(tensor) and not is_inexact(tensor) and tensor.numel() > 0


def _run(
    subject: Subject,
    steps: Sequence[Step],
    cast_to: torch.dtype | None,
    least_dims: int,
    is_first: bool = False,
    lanes_for: torch.dtype | None = None,
) -> Run:
    model = subject.model
    has_only_inputs = subject.backward and not any(p.requires_grad for p in model.parameters())

    def prepare(tensor: Tensor) -> Tensor:
        if cast_to and tensor.ndim >= least_dims and magnitude(tensor) <= torch.finfo(cast_to).max:
            tensor = converted(tensor, cast_to)
        if has_only_inputs and not tensor.requires_grad and is_plain(tensor):
            tensor = copy_inputs(tensor.detach().requires_grad_().view_as(tensor))  # No leaf.
        return tensor

    with subject.afresh(subject.backward, prepare) as inputs:
        # Weights that were made in inference mode can be given new values only there.
        is_inference = any(p.is_inference() for p in model.parameters())
        with torch.inference_mode() if is_inference else contextlib.nullcontext():
            for step in steps:
                step.apply(model)
            if cast_to:
                model.to(cast_to)
        inventory = Inventory(model)
        constants = Constants(model, inventory, lanes_for)
        on_draw = subject.draws.record if is_first else subject.draws.player()
        tracer = Tracer(subject, inventory, constants, on_draw)
        pairs = zip(numeric(tensors_in(inputs)), numeric(tensors_in(subject.inputs)), strict=True)
        for index, (new, old) in enumerate(pairs):
            if new.dtype != old.dtype:
                tracer.errors[INPUTS, None, index] = {INPUTS: relative_error([new], [old])}

        output = tracer.forward(*inputs)
        # Held tensors and inputs' state are about to be put back.
        outputs = [
            t.detach().clone() if inventory.find(t) else t.detach() for t in judged_outputs(output)
        ]
        run = Run(tracer, lost_pins(model), outputs, None)
        if subject.backward and tracer.failure is None:
            _run_backward(subject, run, inventory, roots_of(output))
        run.findings += [*tracer.findings, *tracer.judge.findings()]
    if failure := tracer.failure:
        traceback.clear_frames(failure.error.__traceback__)  # They hold activations.
        run.findings += filter(None, [failure.finding()])
    return run


def _run_backward(subject: Subject, run: Run, inventory: Inventory, roots: list[Tensor]) -> None:
    trainable = [
        h for h in inventory.all if isinstance(h.tensor, nn.Parameter) and h.tensor.requires_grad
    ]
    found = run.tracer.backward(roots, [held.tensor for held in trainable])
    if found is None:
        return
    gradients: dict[Held, Tensor] = {}
    for held, gradient in zip(trainable, found, strict=True):
        if gradient is None:
            cause = "cut off" if held in run.tracer.used else "unused"
            run.findings.append(_findings.no_gradient(held.name, cause))
        elif is_loss(roots):
            gradients[held] = gradient
        else:  # One that the user has computed has the true size, and the audit's has not.
            gradients[held] = subject.gradients.get(id(held.tensor), gradient)
    if subject.optimizer is not None:
        run.lost_updates = shares = _optimizer.lost_shares(subject.optimizer, gradients)
        advice = _optimizer.advice(subject.optimizer)
        run.findings += [
            _findings.lost_step(held.name, held.tensor.dtype, shares[held.name], advice)
            for held in gradients
            if is_narrow(held.tensor.dtype) and shares.get(held.name, 0.0) > _limits.LOST_SHARE
        ]
