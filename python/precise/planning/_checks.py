"""Refusing what cannot be planned for, before any work is done on it."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._core.nested import map_tensors, tensors_in
from .._trace import Health, health, output_tensors
from ._apply import scripted_module, tensors_of
from ._ops import NARROW
from ._runs import Runs


def check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")
    if scripted := scripted_module(model):
        raise TypeError(f"{caller}: {scripted} is TorchScript; use the module that it was made of")
    for name, tensor in tensors_of(model).items():
        if is_lazy(tensor):
            raise ValueError(f"{caller}: {name} is not initialised; run the model once first")


def check_arguments(model: nn.Module, dtype: object, tolerance: object, budget: object) -> None:
    if dtype not in NARROW:
        error = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise error(f"plan: dtype must be torch.float16 or torch.bfloat16, got {dtype!r}")
    for name, value in (("budget", budget), ("tolerance", 0 if tolerance is None else tolerance)):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"plan: {name} must be a number, got {value!r}")
        if math.isnan(value) or value < 0:
            raise ValueError(f"plan: {name} must be 0 or more, got {value!r}")
    for name, tensor in tensors_of(model).items():
        if tensor.is_meta:
            raise ValueError(f"plan: {name} is on the meta device; planning needs the weights")
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"plan: {name} is sharded; plan for the model before you shard it")


def check_reference(runs: Runs) -> str | None:
    """Refuse a reference that nothing can be compared with. Returns a warning, if one is due."""
    first = runs.reference(0)
    varies = False
    for index in range(len(runs.batches)):
        output = runs.reference(index)
        if not output_tensors(output) and runs.metric.power:
            raise ValueError(
                f"plan: the output for batch {index} has no floating values for the metric "
                f"{runs.metric.name!r} to compare; pass a function as metric"
            )
        if health(output_tensors(output)) is Health.BROKEN:
            raise ValueError(
                f"plan: the reference is not finite: in float32 the model already gives NaN or "
                f"inf for batch {index}. precise.audit can show where that starts"
            )
        varies = varies or not _are_equal(output, first)
    if varies or _responds(runs, first):
        return None
    return (
        "plan: the model seems to ignore its input: its output is the same for every batch, and "
        "for a changed one. The plan's error may say little about real use"
    )


def _are_equal(first: Any, second: Any) -> bool:
    ours, theirs = (output_tensors(value) or tensors_in(value) for value in (first, second))
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def _responds(runs: Runs, reference: Any) -> bool:
    def change(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or not tensor.numel():
            return tensor
        if tensor.is_floating_point():
            ramp = torch.linspace(0.1, 0.4, tensor.numel()).view(tensor.shape)
            return tensor * 0.5 + ramp.to(tensor)
        rolled = tensor.roll(1)
        # Indices must stay in range, so constant ones go down by one.
        is_stuck = torch.equal(rolled, tensor) and tensor.dtype != torch.bool and tensor.min() > 1
        return tensor - 1 if is_stuck else rolled

    batch = runs.batches[0]
    changed = map_tensors(change, batch)
    inputs = tensors_in(batch)
    if not inputs or all(map(torch.equal, inputs, tensors_in(changed))):
        return len(runs.batches) == 1  # There is no telling.
    try:
        return not _are_equal(runs.run_wide(changed), reference)
    except Exception:  # It has noticed.
        return True
