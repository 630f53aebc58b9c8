"""What the survey of one batch knows of each value."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._trace import numeric, unobserved
from . import _ops
from ._charges import Charges
from ._ledger import ALWAYS, Ledger
from ._observe import PRODUCT, Observations, Site, extent

TINY = 2.0**-8  # An operand below this is scaled up, out of float16's subnormals.


class Value(NamedTuple):
    mask: int = 0
    stored: str | None = None  # The tensor that the cast rounds, and that this is a view of.


class Books:
    """Each value's mask, and the charges for rounding them."""

    def __init__(
        self, ledger: Ledger, plain: Observations, charges: Charges, dtype: torch.dtype
    ) -> None:
        self.ledger, self.plain, self.charges, self.dtype = ledger, plain, charges, dtype
        self.is_over = False
        self.values = WeakIdKeyDictionary()
        self._losses = WeakIdKeyDictionary()

    def value(self, tensor: Tensor) -> Value:
        """A tensor from nowhere is a plain attribute or a constant, which no cast changes."""
        return self.values.get(tensor) or Value(ALWAYS)

    def union(self, tensors: Sequence[Tensor]) -> int:
        """The mask of what they are promoted to, in which scalars have no say."""
        deciding = [tensor for tensor in tensors if tensor.dim()] or tensors
        return _join(self.value(tensor).mask & ~ALWAYS for tensor in deciding)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        with unobserved(), torch.enable_grad():
            yield

    def tied(self, tensor: Tensor) -> Tensor:
        """`tensor` in the graph, and no view, whose hook a later write would lose."""
        if not numeric([tensor]) or (tensor.requires_grad and tensor._base is None):
            return tensor
        return tensor + self.charges.anchor

    def loss(self, tensor: Tensor) -> Tensor:
        """What rounding adds to `tensor`. Overflow is the business of the peaks.

        A value is charged again by each product that takes it, and those charges share one loss.
        """
        version = None if tensor.is_inference() else tensor._version
        known_version, loss = self._losses.get(tensor, (None, None))
        if loss is None or known_version != version:
            exact = tensor.detach()
            loss = compact(exact.to(self.dtype).to(exact.dtype).sub_(exact))
            self._losses[tensor] = version, loss
        return loss

    def rounds(
        self,
        tensor: Tensor,
        mask: int,
        place: str,
        site: Site | None = None,
        spared_by: int | None = None,
        is_exact: bool = False,
    ) -> float:
        """Note a new value, which is rounded unless `mask` is met. Returns its peak."""
        self.values[tensor] = Value(mask)
        # What a constructor leaves in memory is no value of the model's.
        peak, is_broken = (0.0, True) if site and "empty" in site[1] else extent(tensor)
        if site is not None:
            self.ledger.sites[site] = self.ledger.sites.get(site, False) or is_broken
        self.ledger.note_peak(mask, place, peak)
        if peak and not is_exact and not mask & ALWAYS:
            self.charges.add(tensor, self.loss(tensor), peak, [(spared_by or mask, 1)])
        return peak

    def stored_peak(self, tensor: Tensor) -> float:
        return extent(tensor)[0] if self.dtype == torch.float16 else 0.0


def run_with_gradients(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Also where the model has turned them off, as around a table of positions."""
    try:
        with torch.enable_grad():
            return func(*args, **kwargs)
    except RuntimeError:  # Some ops, such as `numpy` and those with `out=`, refuse gradients.
        args, kwargs = _ops.map_floats(Tensor.detach, args, kwargs)
        with torch.no_grad():
            return func(*args, **kwargs)


def compact(change: Tensor) -> Tensor:
    """A change is kept until backward, and two digits of it are enough."""
    return change.nan_to_num_(0, 0, 0).bfloat16()


def _join(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def place_of(site: Site) -> str:
    what = "the product" if site[1] == PRODUCT else f"`{site[1]}`"
    return f"{what} in {site[0] or 'the model'}"
