"""The float64 replay of one module call.

Note [Lockstep replay]
A module is not called twice: that would draw new dropout masks, append to key-value caches again,
and need a float64 copy of everything under it. Instead each op of the module's own code is run
again in float64 right after the real one, on *shadows* of its operands. A tensor that has no shadow
is taken as exact: the module's inputs, its weights, and what its children return. So the difference
between a result and its shadow is the module's own error. Integers, and with them control flow and
indices, are always the real run's.

A shadow belongs to a storage, not to a tensor, so views and in-place ops need no special care. It
is freed with its storage, or when the module returns.

A shadow has *lanes*. `EXACT` is the replay itself. With `cast_to`, there is one more lane for each
held tensor that the value depends on, in which that tensor alone was rounded.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from ..amp._nested import tensors_in
from . import _wide
from ._dispatch import Call
from ._measures import norm, pieces, ratio
from ._tensors import Held, is_inexact, numeric, roundoff
from ._wide import Product, wide_dtype

Lane = Held | None
EXACT: Lane = None


@dataclasses.dataclass
class _Shadow:
    dtype: torch.dtype  # The real one. Viewed as any other, the storage has no shadow.
    size: int  # Of the storage, in bytes.
    lanes: dict[Lane, Tensor | Product]  # Each is flat, and laid out like the storage.
    coarsest: torch.dtype  # The least precise dtype that the value went through.
    is_table: bool  # Made from integers and held vectors alone, as position tables are.
    is_borrowed: bool = False  # The lanes are products, or the memory of a cast's source.


@dataclasses.dataclass
class Measurement:
    """Errors of one tensor, each as the norm of the difference over the norm of the replay."""

    error: float
    coarsest: torch.dtype
    harm: dict[Held, float]  # What rounding each held tensor would do.


class Replay:
    """See Note [Lockstep replay].

    Args:
        find_held: The held tensor, if any, that a tensor is a view of.
        suspects: The held tensors that get a lane. The caller may remove some at any time.
        cast_to: What they are rounded to.
    """

    def __init__(
        self,
        find_held: Callable[[Tensor], Held | None],
        suspects: set[Held],
        cast_to: torch.dtype | None,
    ) -> None:
        self._find_held, self._suspects, self._cast_to = find_held, suspects, cast_to
        self._shadows: WeakKeyDictionary[UntypedStorage, _Shadow] = WeakKeyDictionary()

    def follow(self, call: Call, returned: Any) -> bool:
        """Replay `call`, and say whether that was possible.

        A call that writes to an operand must come here before it really runs; others after.
        """
        results = call.results(returned)
        wanted = numeric(results)
        if not wanted or _wide.is_allocation(call):
            return True
        followed = False
        if _wide.can_replay(call) and not _wide.is_random(call):
            try:
                self._follow(call, returned, results)
                followed = True
            except (RuntimeError, IndexError, TypeError, ValueError):
                pass  # No float64 kernel, or no memory for it. The real op speaks for itself.
        if not followed:
            self.forget(wanted)
        # Noise, such as a dropout mask, is as good as an input.
        return followed or (_wide.is_random(call) and "dropout_p" not in call.arguments)

    def forget(self, tensors: list[Tensor]) -> None:
        for tensor in numeric(tensors):
            self._shadows.pop(tensor.untyped_storage(), None)

    def settle(self) -> None:
        """Stop depending on other tensors' memory, which is about to be written to."""
        for shadow in list(self._shadows.values()):
            if shadow.is_borrowed:
                for lane, flat in shadow.lanes.items():
                    is_product = isinstance(flat, Product)
                    shadow.lanes[lane] = _flat(flat).to(torch.float64, copy=not is_product)
                shadow.is_borrowed = False

    def measure(self, tensor: Tensor) -> Measurement:
        shadow, lanes = self._shadow(tensor), self._lanes([tensor])
        if shadow is None and not lanes:
            return Measurement(0.0, tensor.dtype, {})
        size = error = 0.0
        harm = dict.fromkeys(lanes, 0.0)
        for real, exact, *rounded in self._pieces(tensor, [EXACT, *lanes]):
            exact = exact.to(wide_dtype(exact.dtype))
            piece_size, piece_error = norm(exact), norm(exact - real)
            keep = None
            if not math.isfinite(piece_error):  # Non-finite values are a finding of their own.
                keep = real.isfinite() & exact.isfinite()
                piece_size, piece_error = norm(exact, keep), norm(exact - real, keep)
            size, error = math.hypot(size, piece_size), math.hypot(error, piece_error)
            for lane, values in zip(lanes, rounded, strict=True):
                harm[lane] = math.hypot(harm[lane], norm(exact - values, keep))
        return Measurement(
            ratio(error, size),
            shadow.coarsest if shadow else tensor.dtype,
            {lane: ratio(value, size) for lane, value in harm.items()},
        )

    def hand_over(self, tensor: Tensor, receiver: Replay) -> None:
        """Let a table's lanes go with it: one module may make angles and another their cosines."""
        shadow = self._shadow(tensor)
        if shadow is None or not shadow.is_table or not (lanes := self._lanes([tensor])):
            return
        real, exact = _whole_storage(tensor), _flat(shadow.lanes[EXACT])
        # For the receiver the real values are exact, so only each lane's difference is kept.
        moved: dict[Lane, Tensor | Product] = {EXACT: real.to(torch.float64, copy=True)}
        for lane in lanes:
            moved[lane] = _flat(shadow.lanes.get(lane, exact)).double() - exact + real
        receiver._shadows[tensor.untyped_storage()] = dataclasses.replace(
            shadow, lanes=moved, coarsest=torch.float64, is_borrowed=False
        )

    def _follow(self, call: Call, returned: Any, results: list[Tensor]) -> None:
        operands, wanted = numeric(call.operands), numeric(results)
        storages = {t.untyped_storage() for t in call.operands}
        if not call.written and any(t.untyped_storage() in storages for t in wanted):
            return  # A view that does not say so.
        shadows = [shadow for t in operands if (shadow := self._shadow(t))]
        lanes = [EXACT, *self._lanes(operands)]
        if not shadows and lanes == [EXACT] and _wide.is_exact(call, wanted[0]):
            return

        first = wanted[0]
        values: list[dict[Lane, Tensor | Product]] = [{} for _ in results]
        is_borrowed = False
        if call.written:
            values = [self._private_lanes(t, lanes) if numeric([t]) else {} for t in results]
            for tensor, own in zip(results, values, strict=True):
                if own:
                    self._store(tensor, own, operands, is_borrowed)
            for lane in lanes:
                _wide.run_wide(call, functools.partial(self._widen, lane=lane), torch.float64)
            return
        if call.is_cast and _same_layout(call.operands[0], first):
            values[0] = {
                lane: _as_flat(self._value(call.operands[0], lane), first) for lane in lanes
            }
            is_borrowed = True
        elif Product.suits(call, first):
            for lane in lanes:
                values[0][lane] = Product(call, functools.partial(self._value, lane=lane))
            is_borrowed = True
        else:
            for lane in lanes:
                widen = functools.partial(self._widen, lane=lane)
                wide = _wide.run_wide(call, widen, torch.float64, returned)
                for own, real, value in zip(values, results, tensors_in(wide), strict=False):
                    if numeric([real]) and value.shape == real.shape:
                        own[lane] = _as_flat(value.to(wide_dtype(real.dtype)), real)
        for tensor, own in zip(results, values, strict=True):
            if own:
                self._store(tensor, own, operands, is_borrowed)

    def _store(
        self,
        tensor: Tensor,
        lanes: dict[Lane, Tensor | Product],
        operands: list[Tensor],
        is_borrowed: bool,
    ) -> None:
        dtypes, is_table = [tensor.dtype.to_real()], True
        for operand in operands:
            if shadow := self._shadow(operand):
                dtypes.append(shadow.coarsest)
                is_table &= shadow.is_table
            else:
                held = self._find_held(operand)
                is_table &= held is not None and held.tensor.squeeze().ndim <= 1
        storage = tensor.untyped_storage()
        self._shadows[storage] = _Shadow(
            dtypes[0], storage.nbytes(), lanes, max(dtypes, key=roundoff), is_table, is_borrowed
        )

    def _private_lanes(self, tensor: Tensor, lanes: list[Lane]) -> dict[Lane, Tensor | Product]:
        """Lanes for the storage of `tensor` that an op may write to."""
        shadow, whole = self._shadow(tensor), _whole_storage(tensor)
        have = shadow.lanes if shadow else {}
        return {
            lane: have[lane]
            if lane in have
            else self._value(whole, lane).to(torch.float64, copy=True)
            for lane in lanes
        }

    def _shadow(self, tensor: Tensor) -> _Shadow | None:
        storage = tensor.untyped_storage()
        shadow = self._shadows.get(storage)
        if shadow and (shadow.dtype, shadow.size) == (tensor.dtype.to_real(), storage.nbytes()):
            return shadow
        return None

    def _lanes(self, tensors: list[Tensor]) -> list[Held]:
        """The suspects that `tensors` depend on."""
        found: list[Lane] = []
        for tensor in tensors if self._suspects else ():
            shadow = self._shadow(tensor)
            found += shadow.lanes if shadow else [self._find_held(tensor)]
        return [lane for lane in dict.fromkeys(found) if lane and lane in self._suspects]

    def _value(self, tensor: Tensor, lane: Lane) -> Tensor:
        """The values of `tensor` in `lane`, in whatever dtype holds them without a copy."""
        shadow = self._shadow(tensor) if is_inexact(tensor) else None
        if shadow is None:
            if lane and self._cast_to and self._find_held(tensor) is lane:
                return tensor.detach().to(self._cast_to)
            return tensor.detach()
        lane = lane if lane in shadow.lanes else EXACT
        flat = shadow.lanes[lane] = _flat(shadow.lanes[lane])
        return _view(flat, tensor)

    def _widen(self, tensor: Tensor, lane: Lane) -> Tensor:
        # Batch norm writes to operands without declaring it: never hand it the real ones.
        return self._value(tensor, lane).to(wide_dtype(tensor.dtype), copy=not self._shadow(tensor))

    def _pieces(self, tensor: Tensor, lanes: list[Lane]) -> Iterator[tuple[Tensor, ...]]:
        """Matching small pieces of the real tensor and of each lane."""
        shadow = self._shadow(tensor)
        if shadow and tensor.numel() * tensor.element_size() == shadow.size:
            products = [p for lane in lanes if isinstance(p := shadow.lanes.get(lane), Product)]
            if len(products) == len(lanes):
                real = _whole_storage(tensor).view(products[0].shape)
                for block in products[0].blocks():
                    yield real[:, block], *(product.columns(block) for product in products)
                return
        values = [tensor.detach(), *(self._value(tensor, lane) for lane in lanes)]
        yield from pieces(*values)


def _flat(lane: Tensor | Product) -> Tensor:
    return lane.compute().view(-1) if isinstance(lane, Product) else lane


def _whole_storage(tensor: Tensor) -> Tensor:
    """All of the storage of `tensor`, flat; complex numbers are pairs of reals."""
    whole = torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device)
    return whole.set_(tensor.untyped_storage())


def _view(flat: Tensor, like: Tensor) -> Tensor:
    """What `like` would be if its storage held `flat`."""
    if like.is_complex():
        if flat.dtype != torch.float64 or flat.storage_offset() % 2:
            flat = flat.to(torch.float64, copy=True)
        flat = torch.view_as_complex(flat[: flat.numel() // 2 * 2].view(-1, 2))
    offset = flat.storage_offset() + like.storage_offset()
    view = flat.as_strided(like.shape, like.stride(), offset)
    return view.conj() if like.is_conj() else -view if like.is_neg() else view


def _same_layout(source: Tensor, result: Tensor) -> bool:
    return (
        not (source.is_complex() or result.is_complex())
        and source.device == result.device
        and source.stride() == result.stride()
    )


def _as_flat(values: Tensor, like: Tensor) -> Tensor:
    """`values`, laid out like the storage of `like`."""
    count = like.untyped_storage().nbytes() // like.element_size()
    if like.is_complex():
        flat = values.new_zeros(2 * count, dtype=torch.float64)
    elif values.stride() == like.stride() and count == like.numel():
        return values.as_strided((count,), (1,))
    else:
        flat = values.new_zeros(count)
    _view(flat, like).copy_(values)
    return flat
