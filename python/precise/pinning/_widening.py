"""What a widened module does on each call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import _rounding
from .._core import autocast
from .._core.nested import map_tensors, tensors_in


@dataclasses.dataclass(frozen=True, eq=False)
class Widening:
    """The wrapper of a widened module's ``forward``. Stored pickles name it and its fields."""

    dtype: torch.dtype
    out_dtype: torch.dtype | None
    # The dtype that each tensor would have by now, by its name within the module. Parameters come
    # first. Tensors that a pin or a widened ancestor would have kept wide anyway are left out.
    unwidened: Mapping[str, torch.dtype]
    weight_dtype: torch.dtype | None  # That of the first of those, or else of any weight.
    multiplies: bool  # Whether it holds the weight of a product, whose result autocast narrows.
    keywords: tuple[str, ...]  # The parameters of ``forward``, in order.

    @property
    def dtypes(self) -> set[torch.dtype]:
        return set(self.unwidened.values())

    def following(self, change: Callable[[str, torch.dtype], torch.dtype]) -> Widening:
        """This widening after a cast or a load that would have changed the tensors' dtypes."""
        unwidened = {name: change(name, dtype) for name, dtype in self.unwidened.items()}
        real = (dtype for dtype in unwidened.values() if dtype.is_floating_point)
        weight_dtype = next(real, self.weight_dtype)
        return dataclasses.replace(self, unwidened=unwidened, weight_dtype=weight_dtype)

    def __call__(
        self,
        module: Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        kwargs = _rounding.in_order(kwargs, self.keywords)
        tensors = tensors_in((args, kwargs))
        (args, kwargs), inputs = _rounding.widen_all("widen", (args, kwargs), self.dtype)
        default = self._default_dtype(inputs[0][0] if inputs else None)
        with autocast.off(tensors):
            result = forward(*args, **kwargs)

        def narrow(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            if self.out_dtype is not None:
                return _rounding.convert(tensor, self.out_dtype)
            for original, wide in inputs:
                if tensor is wide:  # Handed through, as masks and position biases are.
                    return _rounding.convert(tensor, original.dtype)
            # A result of another dtype was given it by the module, which would have done the same.
            if default is None or tensor.dtype != self.dtype:
                return tensor
            return _rounding.convert(tensor, default)

        return map_tensors(narrow, result)

    def _default_dtype(self, first: Tensor | None) -> torch.dtype | None:
        if first is None:
            return self.weight_dtype
        kind = first.device.type
        is_narrowed = self.multiplies and first.dtype != torch.float64
        if is_narrowed and autocast.has_autocast(kind) and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
        if self.weight_dtype is not None and self.weight_dtype in _rounding.HALF:
            return self.weight_dtype
        return first.dtype
