"""A float32 run that notes, for each value, what rounding it would cost and what would spare it."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._core.batches import copy_inputs
from .._core.nested import map_tensors, tensors_in
from .._trace import numeric, output_tensors, unobserved
from .._trace._measures import norm
from . import _ops
from ._apply import parameter_names, set_rules, tensors_of
from ._charges import Charges
from ._ledger import ALWAYS, Key, Ledger, Tally
from ._observe import PRODUCT, Listener, Observations, Site, extent, shares_memory
from ._products import Attention, Product
from ._rules import Rule
from ._runs import Runs, twin

_PROBES = 3  # The fewest backward passes, over all batches together.
_EXAGGERATION = 8  # Flips are rare, so they are counted under this many times the rounding error.
TINY = 2.0**-8  # An operand below this is scaled up, out of float16's subnormals.


class _Value(NamedTuple):
    mask: int = 0
    stored: str | None = None  # The tensor that the cast rounds, and that this is a view of.


def survey(runs: Runs, plain: Observations, rounded: set[str]) -> Ledger:
    """Survey every batch. `rounded` names the tensors that the plain cast leaves in 16 bits."""
    model, ledger = twin(runs.model), Ledger()
    generator = torch.Generator().manual_seed(0)
    probes = math.ceil(_PROBES / len(runs.batches))
    for batch in runs.batches:
        with runs.trial(model, grad=True), _saving_as_it_is():
            run = _Survey(ledger, plain, Charges(generator), runs.dtype)
            run.listen(model, rounded)
            args, kwargs = run.take_inputs(parameter_names(model), *runs.arguments(batch))
            with runs.float32():
                outputs = output_tensors(model(*args, **kwargs))
                run.is_over = True
                run.charges.settle(outputs, runs.metric, probes, ledger)
            del run, outputs, args, kwargs
    return ledger


def _saving_as_it_is() -> contextlib.AbstractContextManager[None]:
    """Lets backward use values that were since written to: a rough gradient is enough here."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class _Surveyor(Listener):
    def __init__(
        self, run: _Survey, module: str, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(module, rule)
        self._run = run
        self._inputs = run.union(_ops.floats_in(args, kwargs))

    def run_op(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._run.is_over or name in ("dim", "size", "numel", "__set__"):
            return func(*args, **kwargs)
        return self._run.op(self.site(name), func, args, kwargs, self._inputs)

    def run_product(self, product: Product, number: int) -> Any:
        if self._run.is_over:
            return product.run(product.operands, product.bias)
        return self._run.product(self.site(PRODUCT), product)


class _Survey:
    """Of one batch. Gradients are on for every op, also where the model has turned them off."""

    def __init__(
        self, ledger: Ledger, plain: Observations, charges: Charges, dtype: torch.dtype
    ) -> None:
        self.ledger, self.plain, self.charges, self.dtype = ledger, plain, charges, dtype
        self.is_over = False
        self._values = WeakIdKeyDictionary()
        self._stored_peaks: dict[str, float] = {}

    def listen(self, model: torch.nn.Module, rounded: set[str]) -> None:
        for name, rule in set_rules(model, self.dtype).items():
            rule.make_guard = functools.partial(_Surveyor, self, name)
        for name, tensor in tensors_of(model).items():
            if tensor not in self._values:
                self._values[tensor] = _Value(0, name) if name in rounded else _Value(ALWAYS)

    def take_inputs(
        self, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        def take(name: str, tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            with self._measuring():
                tensor = self._tied(_ops.widen(tensor.detach()))
                self._rounds(tensor, self.ledger.bit(Key("input", name)), f"the input {name}")
            return tensor

        args, kwargs = copy_inputs((args, kwargs))
        names = [*names, *map(str, range(len(names), len(args)))]
        return (
            [map_tensors(functools.partial(take, n), a) for n, a in zip(names, args, strict=False)],
            {n: map_tensors(functools.partial(take, n), a) for n, a in kwargs.items()},
        )

    def value(self, tensor: Tensor) -> _Value:
        """A tensor from nowhere is a plain attribute or a constant, which no cast changes."""
        return self._values.get(tensor) or _Value(ALWAYS)

    def union(self, tensors: Sequence[Tensor]) -> int:
        """The mask of what they are promoted to, in which scalars have no say."""
        deciding = [tensor for tensor in tensors if tensor.dim()] or tensors
        return _join(self.value(tensor).mask & ~ALWAYS for tensor in deciding)

    def op(
        self, site: Site, func: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: int
    ) -> Any:
        name, operands = site[1], _ops.floats_in(args, kwargs)
        is_in_place = _ops.is_in_place(name, kwargs) and bool(operands) and operands[0] is args[0]
        stored = [t for t in operands[is_in_place:] if self.value(t).stored]
        before = None
        if is_in_place and stored and name != "__setitem__":
            with unobserved():
                before = args[0].detach().clone()
        result = _run(func, args, kwargs)
        if name == "__setitem__" and is_in_place:
            with self._measuring():
                for source in operands[1:]:
                    self.ledger.note_peak(self.value(args[0]).mask, _place(site), extent(source)[0])
        if not isinstance(result, (Tensor, tuple, list)):
            return result

        def again(change: Any) -> list[Tensor]:
            changed, options = _ops.map_floats(change, args, kwargs)
            if before is not None:
                changed[0] = before
            with torch.no_grad():
                return tensors_in(func(*changed, **options))

        with self._measuring():
            if _ops.is_cast(name, args, kwargs) and operands and _is_float(result):
                return self._cast(site, args[0], result, inputs)
            if not is_in_place:
                self._count_flips(name, operands, tensors_in(result), again)
            position = iter(range(2**31))

            def note(tensor: Tensor) -> Tensor:
                index = next(position)
                if not tensor.is_floating_point() or not numeric([tensor]):
                    return tensor
                source = next((t for t in operands if shares_memory(tensor, t)), None)
                if source is not None and not is_in_place:
                    self._values[tensor] = self.value(source)
                    return tensor
                if is_in_place:
                    mask = self.value(args[0]).mask
                else:
                    tensor, mask = self._tied(tensor), self._mask(site, operands, kwargs)
                if stored:
                    pin = self._pin(name, stored, tensor, lambda change: again(change)[index])
                    mask |= 0 if is_in_place else pin
                self._rounds(tensor, mask, _place(site), site, is_exact=name in _ops.EXACT)
                return tensor

            return map_tensors(note, result)

    def product(self, site: Site, product: Product) -> Any:
        ledger, (module, _, number) = self.ledger, site
        label = self.plain.label(module, number)
        is_narrow = site in self.plain.narrow_products or site not in self.plain.narrow
        stored = [self.value(t).stored for t in (*product.operands, product.bias) if t is not None]
        names = tuple(dict.fromkeys(filter(None, stored)))

        def bit(kind: str, tensors: tuple[str, ...] = ()) -> int:
            return ledger.bit(Key(kind, module, None, label, tensors)) if is_narrow else ALWAYS

        widen = bit("widen", names) if names else 0
        wide, scale = bit("operands") | widen, bit("scale") if product.scalable else 0
        tally = ledger.products[module, label] if is_narrow else Tally()
        with self._measuring():
            operands = [
                self._operand(site, product, index, tally, wide, widen, scale)
                for index in range(len(product.operands))
            ]
            if product.bias is not None and (name := self.value(product.bias).stored):
                ledger.note_peak(widen, name, self._stored_peak(product.bias))
        result = _run(product.run, (operands, product.bias), {})
        if not numeric(tensors_in(result)[:1]):
            return result
        with self._measuring():
            result = map_tensors(self._tied, result)
            first, *others = tensors_in(result)
            count = product.multiply_adds(first)
            ledger.multiply_adds[module] += count
            tally.multiply_adds += count
            tally.has_kernel &= product.has_kernel
            mask = wide
            if product.scalable:
                mask |= bit("result") | scale
            # Without a kernel, only float32 operands spare the result its rounding to 16 bits.
            peak = self._rounds(
                first, mask, _place(site), site, None if product.has_kernel else wide
            )
            if not product.has_kernel:
                if product.bias is not None and peak > 1000:  # It may be a mask.
                    peak = extent(product.add_bias(first, -product.bias))[0]
                tally.result_peak = max(tally.result_peak, peak)
                ledger.note_peak(wide | scale, _place(site), peak)
            for other in others:
                self._rounds(other, mask, _place(site))
            if names and is_narrow:
                self._weights(module, product, first, peak, tally, widen, bit("offset"))
        return result

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        with unobserved(), torch.enable_grad():
            yield

    def _tied(self, tensor: Tensor) -> Tensor:
        """`tensor` in the graph, and no view, whose hook a later write would lose."""
        if not numeric([tensor]) or (tensor.requires_grad and tensor._base is None):
            return tensor
        return tensor + self.charges.anchor

    def _loss(self, tensor: Tensor) -> Tensor:
        """What rounding adds to `tensor`. Overflow is the business of the peaks."""
        exact = tensor.detach()
        return _compact(exact.to(self.dtype).to(exact.dtype).sub_(exact))

    def _rounds(
        self,
        tensor: Tensor,
        mask: int,
        place: str,
        site: Site | None = None,
        spared_by: int | None = None,
        is_exact: bool = False,
    ) -> float:
        """Note a new value, which is rounded unless `mask` is met. Returns its peak."""
        self._values[tensor] = _Value(mask)
        # What a constructor leaves in memory is no value of the model's.
        peak, is_broken = (0.0, True) if site and "empty" in site[1] else extent(tensor)
        if site is not None:
            self.ledger.sites[site] = self.ledger.sites.get(site, False) or is_broken
        self.ledger.note_peak(mask, place, peak)
        if peak and not is_exact and not mask & ALWAYS:
            self.charges.add(tensor, self._loss(tensor), peak, [(spared_by or mask, 1)])
        return peak

    def _mask(self, site: Site, operands: Sequence[Tensor], kwargs: dict[str, Any]) -> int:
        module, name, _ = site
        is_wide = any(self.value(t).mask & ALWAYS for t in operands if t.dim()) or not operands
        if not self.plain.narrow.get(site, not is_wide):
            return ALWAYS
        mask = 0 if "dtype" in kwargs and kwargs["dtype"] is not None else self.union(operands)
        is_table = any(self.value(t).stored and t.dim() > 1 for t in operands)
        if is_table and name in _ops.LOOKUPS:
            return mask
        if name in _ops.EXACT and operands and "zeros" not in name:
            return mask
        return mask | self.ledger.bit(Key("compute", module, name))

    def _cast(self, site: Site, source: Tensor, result: Tensor, inputs: int) -> Tensor:
        before = self.value(source) if source.is_floating_point() else _Value(ALWAYS)
        is_narrow = self.plain.narrow.get(site, not before.mask & ALWAYS)
        if result is source:
            result = source.view_as(source)  # The same in float32, but not after the cast.
        self.ledger.sites.setdefault(site, False)
        if before.stored or not is_narrow:
            self._values[result] = before._replace(mask=0 if is_narrow else ALWAYS)
            return result
        # Whether the dtype is fixed, or follows some other tensor's, cannot be seen from here.
        keep = self.ledger.bit(Key("compute", site[0], site[1]))
        self.ledger.followers[keep] = site[0], inputs
        result = result if result.requires_grad else self._tied(result)
        peak = self._rounds(result, keep, _place(site), site, is_exact=True)
        if peak:
            self.charges.add(
                result, self._loss(result), peak, [(keep, 1), (keep | before.mask, -1)]
            )
        return result

    def _pin(self, name: str, stored: Sequence[Tensor], result: Tensor, again: Any) -> int:
        """Charge for rounding the stored tensors that an op reads. Returns the bit of their pin."""
        names = tuple(dict.fromkeys(self.value(t).stored or "" for t in stored))
        pin = self.ledger.bit(Key("pin", names[0], tensors=names))
        for tensor in stored:
            self.ledger.note_peak(pin, self.value(tensor).stored or "", self._stored_peak(tensor))
        if all(tensor.dtype == self.dtype for tensor in stored):
            return pin
        if name in _ops.LOOKUPS:
            change = self._loss(result)
        else:
            ids = {id(tensor) for tensor in stored}
            try:
                changed = again(lambda t: _ops.widen(t.to(self.dtype) if id(t) in ids else t))
                change = _compact(changed - result.detach())
            except RuntimeError:  # Such as a factorisation of a matrix that has become singular.
                change = self._loss(result)
        # One element's error is the same wherever it is broadcast to.
        sizes = {size for tensor in stored for size in tensor.shape}
        together = [dim for dim, size in enumerate(result.shape) if size not in sizes]
        together = [] if name in _ops.LOOKUPS else together
        self.charges.add(result, change, extent(result)[0], [(pin, 1)], together)
        return pin

    def _stored_peak(self, tensor: Tensor) -> float:
        return extent(tensor)[0] if self.dtype == torch.float16 else 0.0

    def _count_flips(
        self, name: str, operands: Sequence[Tensor], results: Sequence[Tensor], again: Any
    ) -> None:
        """Gradients do not see comparisons, rankings and conversions to integers."""
        is_step = name in (
            "floor",
            "ceil",
            "round",
            "trunc",
            "sign",
            "floor_divide",
            "__floordiv__",
        )
        chosen = [i for i, t in enumerate(results) if is_step or not t.is_floating_point()]
        live = [t for t in numeric(operands) if t.requires_grad]
        if not chosen or not live or "_like" in name or name.startswith(("new_", "multinomial")):
            return
        losses = {id(tensor): self._loss(tensor) for tensor in live}
        changed = again(lambda t: t + _EXAGGERATION * losses[id(t)] if id(t) in losses else t)
        flipped = max(
            float((changed[i] != results[i]).float().mean().nan_to_num())
            if changed[i].shape == results[i].shape
            else 1.0
            for i in chosen
        )
        for tensor in live if flipped else ():
            self.charges.add_choice(tensor, losses[id(tensor)], flipped / _EXAGGERATION)

    def _operand(
        self,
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
        mask, stored = self.value(operand)
        if stored:
            self.ledger.note_peak(widen, stored, self._stored_peak(operand))
            return operand
        is_attention = isinstance(product, Attention) or (
            not product.has_kernel and product.channel(1) is None and operand.dim() == 4
        )
        if is_attention and index:
            # Float32 operands would copy the cache at each step, at a cost that grows with its length.
            self.ledger.cached |= mask | wide
            self.ledger.attention.add(site[0])
        peak = extent(operand)[0]
        if index not in product.scalable:
            scale = 0
        elif peak:
            tally.peaks[index] = max(tally.peaks.get(index, 0.0), peak)
        self.ledger.note_peak(wide | scale, f"an operand of {_place(site)}", peak)
        if not peak or wide & ALWAYS:
            return operand
        own = operand.view_as(operand) if operand.requires_grad else self._tied(operand)
        spared = wide | scale if peak < TINY and self.dtype == torch.float16 else wide
        self.charges.add(own, self._loss(own), peak, [(spared, 1), (spared | mask, -1)])
        return own

    def _weights(
        self,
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
        stored = [index for index, tensor in enumerate(given) if self.value(tensor).stored]
        if all(given[index].dtype == self.dtype for index in stored):
            return
        with torch.no_grad():
            taken = [t.to(self.dtype) if i in stored else t for i, t in enumerate(given)]
            taken = taken if product.has_kernel else [t.to(result.dtype) for t in taken]
            run = product.sum_wide if product.has_kernel else product.run
            count = len(product.operands)
            rounded = tensors_in(run(taken[:count], taken[count] if taken[count:] else None))[0]
            loss = rounded.neg_().add_(result).nan_to_num_(0, 0, 0)
            channel = product.channel(stored[0]) if stored[0] < count else None
            across = [d for d in range(loss.dim()) if channel and d != loss.dim() + channel]
            mean = None
            is_single = self.plain.label(module, 0) == 0 or self.plain.has_one_product(module)
            if channel and is_single:
                total = (loss.sum(across) if across else loss).view([-1] + [1] * (-channel - 1))
                if tally.loss_sum is None or tally.loss_sum.shape == total.shape:
                    tally.weight = self.value(given[stored[0]]).stored
                    tally.loss_sum = total + (0 if tally.loss_sum is None else tally.loss_sum)
                    tally.rows += loss.numel() // len(total)
                    tally.loss_squares += norm(loss) ** 2
                    mean = tally.offset()
            loss = loss.bfloat16()
        if mean is None:
            self.charges.add(result, loss, peak, [(widen, 1)], across)
        else:
            self.charges.add(result, loss, peak, [(widen | offset, 1)], across)
            self.charges.add(result, loss, peak, [(widen, 1), (widen | offset, -1)], across, mean)


def _run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        with torch.enable_grad():
            return func(*args, **kwargs)
    except RuntimeError:  # Some ops, such as `numpy` and those with `out=`, refuse gradients.
        args, kwargs = _ops.map_floats(Tensor.detach, args, kwargs)
        with torch.no_grad():
            return func(*args, **kwargs)


def _compact(change: Tensor) -> Tensor:
    """A change is kept until backward, and two digits of it are enough."""
    return change.nan_to_num_(0, 0, 0).bfloat16()


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _join(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _place(site: Site) -> str:
    what = "the product" if site[1] == PRODUCT else f"`{site[1]}`"
    return f"{what} in {site[0] or 'the model'}"
