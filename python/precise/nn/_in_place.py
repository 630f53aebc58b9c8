"""Which in-place activations a model relies on.

Comparing outputs cannot tell: an example without negative values shows no difference. So each
activation is given a copy of its input, and matters if the model later reads the original.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .._core.batches import call
from .._core.nested import map_tensors, tensors_in
from .._core.observer import Observer, read
from .._core.snapshot import Snapshot
from .._core.trial import Trial


def relied_on(model: nn.Module, inputs: Any, activations: Sequence[nn.Module]) -> set[nn.Module]:
    """Those of the in-place `activations` whose overwritten input `model` goes on to use."""
    watch = _Watch()
    with Trial(model):
        for activation in activations:
            activation.register_forward_pre_hook(watch.divert, with_kwargs=True)
        with Observer(watch.observe):
            output = call(model.eval(), inputs)
        for kept in (*tensors_in(output), *Snapshot(model).tensors):
            watch.use(kept)
    return watch.needed


@dataclasses.dataclass(eq=False)
class _Write:
    """What one call would have overwritten."""

    activation: nn.Module
    where: Tensor | None  # A mask over the storage's elements, or None for all of them.
    later: list[_Write]  # The writes to its result, which would have been the same memory.


class _Watch:
    def __init__(self) -> None:
        self.needed: set[nn.Module] = set()
        self._writes = weakref.WeakKeyDictionary[UntypedStorage, list[_Write]]()

    def divert(self, activation: nn.Module, args: Any, kwargs: Any) -> Any:
        (x,) = tensors_in((args, kwargs))
        if x.layout != torch.strided or x.is_nested:
            self.needed.add(activation)
            return None
        if self.use(x):  # It writes to the result of an earlier one, too.
            self.needed.add(activation)
        copy, storage = x.clone(), x.untyped_storage()
        where = None
        if (size := storage.nbytes() // x.element_size()) > x.numel():
            where = torch.zeros(size, dtype=torch.bool, device="cpu")
            _like(where, x).fill_(True)
        write = _Write(activation, where, self._writes.setdefault(copy.untyped_storage(), []))
        self._writes.setdefault(storage, []).append(write)
        return map_tensors(lambda _: copy, (args, kwargs))

    def observe(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for tensor in read(op, args, kwargs):
            self.use(tensor)

    def use(self, tensor: Tensor) -> bool:
        """Note that `tensor` is read, and say whether it would have been overwritten."""
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            return False
        writes = self._writes.get(tensor.untyped_storage(), ())
        pending = [write for write in writes if _touches(write, tensor)]
        is_stale = bool(pending)
        while pending:
            write = pending.pop()
            self.needed.add(write.activation)
            pending += write.later
        return is_stale


def _touches(write: _Write, tensor: Tensor) -> bool:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    if write.where is None or len(write.where) != size:
        return True
    return bool(_like(write.where, tensor).any())


def _like(mask: Tensor, tensor: Tensor) -> Tensor:
    return mask.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
