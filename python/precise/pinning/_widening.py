"""What a widened module does on each call."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import _rounding
from .._core import autocast
from .._core.nested import map_tensors, tensors_in, write_back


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
        is_eager = not torch.compiler.is_compiling()
        # A lone tensor, as a norm gets, is spared a walk that takes longer than the norm.
        is_lone = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        in_inference = is_eager and torch.is_inference_mode_enabled()
        with _counting_writes() if in_inference else contextlib.nullcontext():
            if is_lone:
                x = args[0]
                tensors, wide = [x], ((_rounding.at_least(x, self.dtype),), kwargs)
                inputs = [(x, wide[0][0])] if x.is_floating_point() else []
            else:
                given = args, _rounding.in_order(kwargs, self.keywords)
                tensors = tensors_in(given)
                wide, inputs = _rounding.widen_all("widen", given, self.dtype)
        # What the module writes to its copies, as to a cache, is handed on to the caller.
        hand_on_items = write_back(given, wide) if is_eager and not is_lone else None
        versions = [(old, new, new._version) for old, new in inputs if is_eager and new is not old]

        default = self._default_dtype(inputs[0][0] if inputs else None)
        with autocast.off(tensors):
            result = forward(*wide[0], **wide[1])

        if hand_on_items is not None:
            hand_on_items()
        for old, new, version in versions:
            if new._version != version:
                old.copy_(_rounding.convert(new, old.dtype))
        return map_tensors(lambda tensor: self._narrow(tensor, inputs, default), result)

    def _narrow(
        self, tensor: Tensor, inputs: list[tuple[Tensor, Tensor]], default: torch.dtype | None
    ) -> Tensor:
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


@contextlib.contextmanager
def _counting_writes() -> Iterator[None]:
    """A region whose new tensors have a version counter, which those of inference mode lack."""
    with torch.inference_mode(False), torch.no_grad():
        yield
