"""The model and its inputs, set up afresh for each of the audit's runs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core.batches import copy_inputs
from .._core.nested import map_tensors, tensors_in
from .._core.switches import outside_inference
from .._core.tensors import is_plain
from .._core.trial import Trial
from .._trace import Draws

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class Subject:
    """What all the runs share.

    Attributes:
        caches: Whether the caller's autocast region caches casts. The runs bypass that cache.
        on_module: Called for each module call, to show progress.
        gradients: The `grad` that each parameter came with, by its `id`.
        draws: The random numbers of the first run, which the others are given too.
    """

    model: nn.Module
    inputs: Inputs
    backward: bool
    optimizer: Optimizer | None
    trial: Trial
    caches: bool
    on_module: Callable[[], object]
    gradients: dict[int, Tensor]
    draws: Draws = dataclasses.field(default_factory=Draws)

    @contextlib.contextmanager
    def afresh(
        self, grad: bool, convert: Callable[[Tensor], Tensor] | None = None
    ) -> Iterator[Inputs]:
        """A region for one run. It gives copies of the inputs, the floating ones converted."""
        with (
            outside_inference() if grad else contextlib.nullcontext(),
            torch.set_grad_enabled(grad),
        ):
            inputs = copy_inputs(self.inputs)
            if convert:
                # Attention asks whether `query is key`.
                floating = {id(t): t for t in tensors_in(inputs) if t.is_floating_point()}
                converted = {key: convert(tensor) for key, tensor in floating.items()}
                inputs = map_tensors(lambda t: converted.get(id(t), t), inputs)
            yield inputs
        self.trial.reset()

    @property
    def can_be_altered(self) -> bool:
        """Whether a cast or a fix can be tried and undone, by this process alone."""
        return all(is_plain(p) for p in self.model.parameters()) and not any(
            isinstance(module, (torch.jit.ScriptModule, nn.parallel.DistributedDataParallel))
            or any(
                kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).mro()
            )
            for module in self.model.modules()
        )


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, which does not write out an expanded dimension."""
    if not is_plain(tensor) or 0 not in tensor.stride():
        return tensor.to(dtype)
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor[once].to(dtype).expand_as(tensor)
