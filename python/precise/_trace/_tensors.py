"""Small facts about tensors, and an index of those that a model holds."""

from __future__ import annotations

import bisect
import dataclasses
import enum
import math
import operator
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage, nn

from .._core.tensors import dtype_name, is_plain, qualify


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def numeric(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors whose values can be examined, and that rounding can affect."""
    return [t for t in tensors if is_inexact(t) and is_plain(t) and t.numel()]


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding to `dtype`."""
    return torch.finfo(dtype).eps / 2


class Health(enum.IntEnum):
    FINITE = 0
    MASKED = 1  # Has -inf, as masks do on purpose.
    BROKEN = 2  # Has +inf or NaN.


def health(tensors: Iterable[Tensor]) -> Health:
    """The worst health among `tensors`."""
    worst = Health.FINITE
    for tensor in numeric(tensors):
        values = tensor.detach()
        if values.is_complex():
            values = values.abs()
        elif values.element_size() == 1:
            values = values.float()
        # A sum is the cheapest pass that any inf or NaN spoils, but it can also overflow.
        if math.isfinite(values.sum()):
            continue
        if not values.max() < math.inf:
            return Health.BROKEN
        if values.min() == -math.inf:
            worst = Health.MASKED
    return worst


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    """Name, tensor and whether it is registered, for each tensor that `module` itself holds."""
    for registered in (module.named_parameters, module.named_buffers):
        for name, tensor in registered(recurse=False, remove_duplicate=False):
            yield name, tensor, True
    for name, value in vars(module).items():
        if isinstance(value, Tensor):
            yield name, value, False


@dataclasses.dataclass(eq=False)
class Held:
    name: str
    tensor: Tensor
    registered: bool  # As a parameter or buffer, which `model.to` converts.


class Inventory:
    """A model's tensors, to be recognised in any view that reaches an op."""

    def __init__(self, model: nn.Module) -> None:
        unique: dict[int, Held] = {}
        for prefix, module in model.named_modules():
            for name, tensor, registered in own_tensors(module):
                unique.setdefault(id(tensor), Held(qualify(prefix, name), tensor, registered))
        self.all = list(unique.values())
        self._by_identity = unique
        self._by_storage: dict[UntypedStorage, list[tuple[int, Held]]] = {}
        starts = [(_start(h.tensor), h) for h in reversed(self.all) if is_plain(h.tensor)]
        for start, held in sorted(starts, key=_first):
            self._by_storage.setdefault(held.tensor.untyped_storage(), []).append((start, held))

    def find(self, view: Tensor) -> Held | None:
        if not is_plain(view) or not (sharing := self._by_storage.get(view.untyped_storage())):
            return None
        # Flattened weights share a storage: take the last one that starts at or before the view.
        count = bisect.bisect_right(sharing, _start(view), key=_first)
        return sharing[count - 1][1] if count else None

    def describe(self, tensor: Tensor) -> str:
        """Such as `fc.weight: float32[4, 2] on cpu`."""
        held = self.find(tensor) or self._by_identity.get(id(tensor))
        shape = "[nested]" if tensor.is_nested else list(tensor.shape)
        text = f"{dtype_name(tensor.dtype)}{shape} on {tensor.device}"
        return f"{held.name}: {text}" if held else text


_first = operator.itemgetter(0)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()
