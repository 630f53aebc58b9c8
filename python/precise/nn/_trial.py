"""Running a user's model to watch it, without changing it or its inputs."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..amp._nested import map_tensors


@contextlib.contextmanager
def trial(model: nn.Module) -> Iterator[contextlib.ExitStack]:
    """Turns gradients off, and afterwards restores modes, buffers and torch's generators.

    Yields a stack for whatever else is to be undone, such as hooks.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {tensor.device for tensor in [*model.parameters(), *model.buffers()]}:
            if device.type not in ("cpu", "meta"):
                undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        # The fast path of torch's transformer layers goes around modules, with nested tensors.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        undo.callback(torch.backends.mha.set_fastpath_enabled, fast_path)
        torch.backends.mha.set_fastpath_enabled(False)
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if not is_lazy(buffer):
                    undo.callback(_restore, module, name, buffer, buffer.clone())
        yield undo


def _restore(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    if getattr(module, name) is not buffer:
        setattr(module, name, buffer)
    if not buffer.is_meta and not torch.equal(buffer, values):  # It may be an expanded view.
        buffer.resize_as_(values).copy_(values)


def call(model: nn.Module, inputs: Any) -> Any:
    """Calls `model` on a copy of a batch: keywords, positional arguments, or the one argument.

    Items beyond those that `forward` takes, such as a data loader's labels, are left out.
    """
    inputs = map_tensors(torch.clone, inputs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    if type(inputs) not in (tuple, list):
        return model(inputs)
    kinds = [p.kind for p in inspect.signature(model.forward).parameters.values()]
    if Parameter.VAR_POSITIONAL not in kinds:
        inputs = inputs[: sum(kind < Parameter.VAR_POSITIONAL for kind in kinds)]
    return model(*inputs)


def only_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """An activation's input, from what a hook is given."""
    return next(iter([*args, *kwargs.values()]))
