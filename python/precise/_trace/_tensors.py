"""Small facts about tensors, and an index of those that a model holds."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage, nn


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is strided values in a storage: not sparse, nested, meta or a wrapper."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:  # torch.func's wrappers have no storage.
        return False
    return True


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def numeric(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors whose values can be examined, and that rounding can affect."""
    return [t for t in tensors if is_inexact(t) and is_plain(t) and t.numel()]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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


def qualify(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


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
        self._by_storage: dict[UntypedStorage, list[Held]] = {}
        for held in self.all:
            if is_plain(held.tensor):
                self._by_storage.setdefault(held.tensor.untyped_storage(), []).append(held)

    def find(self, view: Tensor) -> Held | None:
        if not is_plain(view):
            return None
        # Flattened weights share a storage: take the last one that starts at or before the view.
        sharing = self._by_storage.get(view.untyped_storage(), [])
        before = [held for held in sharing if _start(held.tensor) <= _start(view)]
        return max(before, key=lambda held: _start(held.tensor), default=None)

    def describe(self, tensor: Tensor) -> str:
        """Such as `fc.weight: float32[4, 2] on cpu`."""
        held = self.find(tensor) or next((h for h in self.all if h.tensor is tensor), None)
        shape = "[nested]" if tensor.is_nested else list(tensor.shape)
        text = f"{dtype_name(tensor.dtype)}{shape} on {tensor.device}"
        return f"{held.name}: {text}" if held else text


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()
