"""Surveying a product: its operands, its weights and its result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.nested import map_tensors, tensors_in
from .._trace import numeric
from .._trace._measures import norm
from . import _ops
from ._books import TINY, Books, place_of, run_with_gradients
from ._ledger import ALWAYS, Key, Tally
from ._observe import Site, extent
from ._products import Attention, Product


def survey_product(books: Books, site: Site, product: Product) -> Any:
    ledger, (module, _, number) = books.ledger, site
    label = books.plain.label(module, number)
    is_narrow = site in books.plain.narrow_products or site not in books.plain.narrow
    stored = [books.value(t).stored for t in (*product.operands, product.bias) if t is not None]
    names = tuple(dict.fromkeys(filter(None, stored)))

    def bit(kind: str, tensors: tuple[str, ...] = ()) -> int:
        return ledger.bit(Key(kind, module, None, label, tensors)) if is_narrow else ALWAYS

    widen = bit("widen", names) if names else 0
    wide, scale = bit("operands") | widen, bit("scale") if product.scalable else 0
    tally = ledger.products[module, label] if is_narrow else Tally()
    with books.measuring():
        operands = [
            _operand(books, site, product, index, tally, wide, widen, scale)
            for index in range(len(product.operands))
        ]
        if isinstance(product, Attention):  # A wide mask would only be rounded in every layer.
            ledger.cached |= books.union(_ops.floats_in(product.args[3:], product.kwargs))
        if product.bias is not None and (name := books.value(product.bias).stored):
            ledger.note_peak(widen, name, books.stored_peak(product.bias))
    result = run_with_gradients(product.run, (operands, product.bias), {})
    if not numeric(tensors_in(result)[:1]):
        return result
    with books.measuring():
        result = map_tensors(books.tied, result)
        first, *others = tensors_in(result)
        count = product.multiply_adds(first)
        ledger.multiply_adds[module] += count
        tally.multiply_adds += count
        tally.has_kernel &= product.has_kernel
        mask = wide
        if product.scalable:
            mask |= bit("result") | scale
        # Without a kernel, only float32 operands spare the result its rounding to 16 bits.
        peak = books.rounds(first, mask, place_of(site), site, None if product.has_kernel else wide)
        if not product.has_kernel:
            if product.bias is not None and peak > 1000:  # It may be a mask.
                peak = extent(product.add_bias(first, -product.bias))[0]
            tally.result_peak = max(tally.result_peak, peak)
            ledger.note_peak(wide | scale, place_of(site), peak)
        for other in others:
            books.rounds(other, mask, place_of(site))
        if names and is_narrow:
            _weights(books, module, product, first, peak, tally, widen, bit("offset"))
    return result


def _operand(
    books: Books,
    site: Site,
    product: Product,
    index: int,
    tally: Tally,
    wide: int,
    widen: int,
    scale: int,
) -> Tensor:
    """Note the rounding of one operand, and return what the product is to take for it."""
    operand = product.operands[index]
    mask, stored = books.value(operand)
    if stored:
        books.ledger.note_peak(widen, stored, books.stored_peak(operand))
        return operand
    is_attention = isinstance(product, Attention) or (
        not product.has_kernel and product.channel(1) is None and operand.dim() == 4
    )
    if is_attention and index:
        # Float32 operands would copy the cache at each step, at a cost that grows with its length.
        books.ledger.cached |= mask | wide
        books.ledger.attention.add(site[0])
    peak = extent(operand)[0]
    if index not in product.scalable:
        scale = 0
    elif peak:
        tally.peaks[index] = max(tally.peaks.get(index, 0.0), peak)
    books.ledger.note_peak(wide | scale, f"an operand of {place_of(site)}", peak)
    if not peak or wide & ALWAYS:
        return operand
    own = operand.view_as(operand) if operand.requires_grad else books.tied(operand)
    spared = wide | scale if peak < TINY and books.dtype == torch.float16 else wide
    books.charges.add(own, books.loss(operand), peak, [(spared, 1), (spared | mask, -1)])
    return own


def _weights(
    books: Books,
    module: str,
    product: Product,
    result: Tensor,
    peak: float,
    tally: Tally,
    widen: int,
    offset: int,
) -> None:
    """Charge for rounding a product's weights, and for what an offset would leave of that."""
    given = [t for t in (*product.operands, product.bias) if t is not None]
    stored = [index for index, tensor in enumerate(given) if books.value(tensor).stored]
    if all(given[index].dtype == books.dtype for index in stored):
        return
    with torch.no_grad():
        taken = [t.to(books.dtype) if i in stored else t for i, t in enumerate(given)]
        taken = taken if product.has_kernel else [t.to(result.dtype) for t in taken]
        run = product.sum_wide if product.has_kernel else product.run
        count = len(product.operands)
        rounded = tensors_in(run(taken[:count], taken[count] if taken[count:] else None))[0]
        del taken
        loss = rounded.neg_().add_(result).nan_to_num_(0, 0, 0)
        channel = product.channel(stored[0]) if stored[0] < count else None
        across = [d for d in range(loss.dim()) if channel and d != loss.dim() + channel]
        mean = None
        is_single = books.plain.label(module, 0) == 0 or books.plain.has_one_product(module)
        if channel and is_single:
            total = (loss.sum(across) if across else loss).view([-1] + [1] * (-channel - 1))
            if tally.loss_sum is None or tally.loss_sum.shape == total.shape:
                tally.weight = books.value(given[stored[0]]).stored
                tally.loss_sum = total + (0 if tally.loss_sum is None else tally.loss_sum)
                tally.rows += loss.numel() // len(total)
                tally.loss_squares += norm(loss) ** 2
                mean = tally.offset()
        loss = loss.bfloat16()
    if mean is None:
        books.charges.add(result, loss, peak, [(widen, 1)], across)
    else:
        books.charges.add(result, loss, peak, [(widen | offset, 1)], across)
        books.charges.add(result, loss, peak, [(widen, 1), (widen | offset, -1)], across, mean)
