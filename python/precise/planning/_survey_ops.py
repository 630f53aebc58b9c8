"""Surveying an op that is no product."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.nested import map_tensors, tensors_in
from .._trace import numeric, unobserved
from . import _ops
from ._books import Books, Value, compact, place_of, run_with_gradients
from ._ledger import ALWAYS, Key
from ._observe import Site, extent, shares_memory

_EXAGGERATION = 8  # Flips are rare, so they are counted under this many times the rounding error.
_STEPS = {"floor", "ceil", "round", "trunc", "sign", "floor_divide", "__floordiv__"}


def survey_op(
    books: Books, site: Site, func: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: int
) -> Any:
    name, operands = site[1], _ops.floats_in(args, kwargs)
    is_in_place = _ops.is_in_place(name, kwargs) and bool(operands) and operands[0] is args[0]
    stored = [t for t in operands[is_in_place:] if books.value(t).stored]
    before = None
    if is_in_place and stored and name != "__setitem__":
        with unobserved():
            before = args[0].detach().clone()
    result = run_with_gradients(func, args, kwargs)
    if name == "__setitem__" and is_in_place:
        with books.measuring():
            for source in operands[1:]:
                books.ledger.note_peak(books.value(args[0]).mask, place_of(site), extent(source)[0])
    if not isinstance(result, (Tensor, tuple, list)):
        return result

    def again(change: Any) -> list[Tensor]:
        changed, options = _ops.map_floats(change, args, kwargs)
        if before is not None:
            changed[0] = before
        with torch.no_grad():
            return tensors_in(func(*changed, **options))

    with books.measuring():
        is_cast = operands and _ops.is_cast(name, args, kwargs)
        if is_cast and isinstance(result, Tensor) and result.is_floating_point():
            return _cast(books, site, args[0], result, inputs)
        if not is_in_place:
            _count_flips(books, name, operands, tensors_in(result), again)
        position = itertools.count()

        def note(tensor: Tensor) -> Tensor:
            index = next(position)
            if not tensor.is_floating_point() or not numeric([tensor]):
                return tensor
            source = next((t for t in operands if shares_memory(tensor, t)), None)
            if source is not None and not is_in_place:
                books.values[tensor] = books.value(source)
                return tensor
            if is_in_place:
                mask = books.value(args[0]).mask
            else:
                tensor, mask = books.tied(tensor), _mask(books, site, operands, kwargs)
            if stored:
                pin = _pin(books, name, stored, tensor, lambda change: again(change)[index])
                mask |= 0 if is_in_place else pin
            books.rounds(tensor, mask, place_of(site), site, is_exact=name in _ops.EXACT)
            return tensor

        return map_tensors(note, result)


def _mask(books: Books, site: Site, operands: Sequence[Tensor], kwargs: dict[str, Any]) -> int:
    module, name, _ = site
    is_wide = any(books.value(t).mask & ALWAYS for t in operands if t.dim()) or not operands
    if not books.plain.narrow.get(site, not is_wide):
        return ALWAYS
    mask = 0 if "dtype" in kwargs and kwargs["dtype"] is not None else books.union(operands)
    is_table = any(books.value(t).stored and t.dim() > 1 for t in operands)
    if is_table and name in _ops.LOOKUPS:
        return mask
    if name in _ops.EXACT and operands and "zeros" not in name:
        return mask
    return mask | books.ledger.bit(Key("compute", module, name))


def _cast(books: Books, site: Site, source: Tensor, result: Tensor, inputs: int) -> Tensor:
    before = books.value(source) if source.is_floating_point() else Value(ALWAYS)
    is_narrow = books.plain.narrow.get(site, not before.mask & ALWAYS)
    if result is source:
        result = source.view_as(source)  # The same in float32, but not after the cast.
    books.ledger.sites.setdefault(site, False)
    if before.stored or not is_narrow:
        books.values[result] = before._replace(mask=0 if is_narrow else ALWAYS)
        return result
    # Whether the dtype is fixed, or follows some other tensor's, cannot be seen from here.
    keep = books.ledger.bit(Key("compute", site[0], site[1]))
    books.ledger.followers[keep] = site[0], inputs
    result = result if result.requires_grad else books.tied(result)
    peak = books.rounds(result, keep, place_of(site), site, is_exact=True)
    if peak:
        books.charges.add(result, books.loss(result), peak, [(keep, 1), (keep | before.mask, -1)])
    return result


def _pin(books: Books, name: str, stored: Sequence[Tensor], result: Tensor, again: Any) -> int:
    """Charge for rounding the stored tensors that an op reads. Returns the bit of their pin."""
    names = tuple(dict.fromkeys(books.value(t).stored or "" for t in stored))
    pin = books.ledger.bit(Key("pin", names[0], tensors=names))
    for tensor in stored:
        books.ledger.note_peak(pin, books.value(tensor).stored or "", books.stored_peak(tensor))
    if all(tensor.dtype == books.dtype for tensor in stored):
        return pin
    if name in _ops.LOOKUPS:
        change = books.loss(result)
    else:
        ids = {id(tensor) for tensor in stored}
        try:
            changed = again(lambda t: _ops.widen(t.to(books.dtype) if id(t) in ids else t))
            change = compact(changed - result.detach())
        except RuntimeError:  # Such as a factorisation of a matrix that has become singular.
            change = books.loss(result)
    # One element's error is the same wherever it is broadcast to.
    sizes = {size for tensor in stored for size in tensor.shape}
    together = [dim for dim, size in enumerate(result.shape) if size not in sizes]
    together = [] if name in _ops.LOOKUPS else together
    books.charges.add(result, change, extent(result)[0], [(pin, 1)], together)
    return pin


def _count_flips(
    books: Books, name: str, operands: Sequence[Tensor], results: Sequence[Tensor], again: Any
) -> None:
    """Gradients do not see comparisons, rankings and conversions to integers."""
    is_step = name in _STEPS
    chosen = [i for i, t in enumerate(results) if is_step or not t.is_floating_point()]
    live = [t for t in numeric(operands) if t.requires_grad]
    if not chosen or not live or "_like" in name or name.startswith(("new_", "multinomial")):
        return
    losses = {id(tensor): books.loss(tensor) for tensor in live}
    changed = again(lambda t: t + _EXAGGERATION * losses[id(t)] if id(t) in losses else t)
    flipped = max(
        float((changed[i] != results[i]).float().mean().nan_to_num())
        if changed[i].shape == results[i].shape
        else 1.0
        for i in chosen
    )
    for tensor in live if flipped else ():
        books.charges.add_choice(tensor, losses[id(tensor)], flipped / _EXAGGERATION)
