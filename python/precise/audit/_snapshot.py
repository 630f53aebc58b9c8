"""Putting a model back as it was found."""

from __future__ import annotations

import contextlib
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .._trace import Inventory, is_plain


class Snapshot:
    """A model's attributes, hooks, tensors and gradients, and the random generators.

    Parameters are copied only when an op is about to write to them, which is rare. Other tensors
    are copied at once, because batch norm updates its statistics without declaring it.
    """

    def __init__(self, model: nn.Module, inventory: Inventory, inputs: list[Tensor]) -> None:
        self._model, self._inventory, self._inputs = model, inventory, inputs
        self._undo = contextlib.ExitStack()
        self._saved: set[UntypedStorage] = set()

    def __enter__(self) -> Snapshot:
        with contextlib.ExitStack() as self._undo:
            tensors = [held.tensor for held in self._inventory.all]
            self._undo.enter_context(_forked_generators([*tensors, *self._inputs]))
            for module in self._model.modules():
                self._save_attributes(module)
            for tensor in tensors:
                grad = tensor.grad if tensor.is_leaf else None
                self._undo.callback(_rebind, tensor, tensor.data, tensor.requires_grad, grad)
                if grad is not None:
                    tensor.grad = None
                if not isinstance(tensor, nn.Parameter):
                    self._save_values(tensor)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def before_write(self, tensor: Tensor) -> None:
        if self._inventory.find(tensor):
            self._save_values(tensor)

    def _save_attributes(self, module: nn.Module) -> None:
        # torch keeps hooks, parameters, buffers and children in such containers too.
        for container in (vars(module), *vars(module).values()):
            if isinstance(container, dict):
                self._undo.callback(_refill, container, dict(container))
            elif isinstance(container, (list, set, deque)):
                self._undo.callback(_refill, container, list(container))
            elif isinstance(container, torch.Generator):
                self._undo.callback(container.set_state, container.get_state())

    def _save_values(self, tensor: Tensor) -> None:
        if is_plain(tensor):
            storage = tensor.untyped_storage()
            if storage not in self._saved:
                self._saved.add(storage)
                self._undo.callback(_restore_bytes, storage, storage.clone())
        elif not tensor.is_meta and not tensor.is_inference():
            self._undo.callback(tensor.detach().copy_, tensor.detach().clone())


def _refill(container: Any, contents: Any) -> None:
    def identities(items: Any) -> list[int]:
        return [*map(id, items), *map(id, items.values() if isinstance(items, dict) else ())]

    if identities(container) != identities(contents):  # It may be immutable.
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(contents)


def _rebind(tensor: Tensor, data: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if is_plain(tensor) and not (tensor.dtype == data.dtype and tensor.is_set_to(data)):
        tensor.data = data
    if not requires_grad and not tensor.is_leaf:
        tensor.detach_()  # An in-place update has tied a buffer to the audit's graph.
    if tensor.is_leaf:
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        tensor.grad = grad


def _restore_bytes(storage: UntypedStorage, saved: UntypedStorage) -> None:
    now, then = (
        torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in (storage, saved)
    )
    if not torch.equal(now, then):  # It may be mapped read-only.
        now.resize_(then.shape).copy_(then)


@contextlib.contextmanager
def _forked_generators(tensors: Iterable[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        for device in {tensor.device for tensor in tensors}:
            if device.type not in ("cpu", "meta"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield
