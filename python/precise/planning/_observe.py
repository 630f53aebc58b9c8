"""Watching a real 16-bit run: which ops are narrow, where guards are needed, and what breaks."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._trace import is_narrow, numeric, unobserved
from . import _ops
from ._products import Product
from ._rules import ROUND, Guard, Rule, count_wide
from ._steps import Step

Site = tuple[str, str, int]  # A module's name, a function's name, and which of its calls there.
PRODUCT = "product"  # Stands for the name of any product.

_MASKED = 1e30  # Beyond this lie the dtype's own limits, which masks use and which a cast follows.
_MOST_PRODUCTS = 32  # More in one module are taken for a loop.


class Listener(Guard):
    """A guard that gives every op a site."""

    def __init__(self, module: str, rule: Rule) -> None:
        super().__init__(rule)
        self.module = module
        self._calls: Counter[str] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.handle(_ops.name_of(func), func, args, kwargs or {})

    def site(self, name: str) -> Site:
        self._calls[name] += 1
        return self.module, name, self._calls[name] - 1


def extent(tensor: Tensor) -> tuple[float, bool]:
    """The largest magnitude that is no mask, and whether there is a NaN or +inf."""
    if not numeric([tensor]) or not tensor.is_floating_point() or tensor.element_size() == 1:
        return 0.0, False
    low, high = map(float, tensor.detach().aminmax())
    if low > -_MASKED and high < _MASKED:
        return max(-low, high), False
    sizes = tensor.detach().abs()
    is_value = sizes < min(_MASKED, torch.finfo(sizes.dtype).max)
    return float(sizes.where(is_value, 0).max()), not high < math.inf


@dataclasses.dataclass
class Observations:
    """What runs of one converted model showed.

    Attributes:
        narrow: For each site with a floating result, whether that has 16 bits.
        narrow_products: The products whose operands have 16 bits.
        broken: Sites that gave a NaN or +inf, in the order in which they did.
        cast_peaks: The largest value that each cast rounded to 16 bits.
        repairs: Steps that the run had to take on the spot.
        widened: The `compute` steps that met a 16-bit value.
        strict: Modules with a product, or another op that wants one dtype.
        guarded: Modules whose guard had something to do.
        culprit: The innermost module that an exception left.
    """

    narrow: dict[Site, bool] = dataclasses.field(default_factory=dict)
    narrow_products: set[Site] = dataclasses.field(default_factory=set)
    broken: dict[Site, None] = dataclasses.field(default_factory=dict)
    cast_peaks: dict[Site, float] = dataclasses.field(default_factory=dict)
    repairs: dict[Step, None] = dataclasses.field(default_factory=dict)
    widened: set[Step] = dataclasses.field(default_factory=set)
    strict: set[str] = dataclasses.field(default_factory=set)
    guarded: set[str] = dataclasses.field(default_factory=set)
    culprit: str | None = None
    calls: Counter[str] = dataclasses.field(default_factory=Counter)
    most_wide: Counter[str] = dataclasses.field(default_factory=Counter)
    product_counts: dict[str, set[int]] = dataclasses.field(
        default_factory=lambda: defaultdict(set)
    )
    loops: set[str] = dataclasses.field(default_factory=set)

    def listen(
        self, rules: Mapping[str, Rule], steps: Sequence[Step], plain: Observations | None
    ) -> None:
        """Note what the modules of a model with `steps` do. `plain` is of the model without."""
        widened = tuple(f"{s.where}.".lstrip(".") for s in steps if s.kind == "widen")
        for name, rule in rules.items():
            narrow = plain.narrow_products if plain and not f"{name}.".startswith(widened) else ()
            rule.make_guard = functools.partial(_Observer, self, plain, narrow, name)

    def has_one_product(self, module: str) -> bool:
        return self.product_counts[module] <= {0, 1}

    def label(self, module: str, number: int) -> int | None:
        """How a step names a product. The number is left out if it is needless or unreliable."""
        counts = self.product_counts[module] - {0}
        if len(counts) != 1 or module in self.loops:
            return None
        return number if 1 < max(counts) <= _MOST_PRODUCTS else None


class _Observer(Listener):
    def __init__(
        self,
        seen: Observations,
        plain: Observations | None,
        narrow: Container[Site],
        module: str,
        rule: Rule,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        super().__init__(module, rule)
        self._seen, self._plain, self._narrow = seen, plain, narrow
        self._weights: set[object] = set()
        self._depth = 0
        seen.most_wide[module] = max(seen.most_wide[module], count_wide(args, kwargs))

    def __enter__(self) -> Any:
        self._depth += 1
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        self._depth -= 1
        seen = self._seen
        if kind is not None:
            seen.culprit = self.module if seen.culprit is None else seen.culprit
        elif not self._depth:
            seen.product_counts[self.module].add(self.products)
            seen.calls[self.module] = max(seen.calls[self.module], self._calls.total())

    def run_op(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        site, floats = self.site(name), _ops.floats_in(args, kwargs)
        is_cast = _ops.is_cast(name, args, kwargs)
        if name in self.rule.wide_ops and self._would_be_narrow(name, is_cast, args, kwargs):
            self._seen.widened.add(Step("compute", self.module, op=name))
        if name in _ops.STRICT or name in _ops.STRICT_WRITES:
            self._note_strict(floats)
        try:
            result = super().run_op(name, func, args, kwargs)
        except (RuntimeError, TypeError) as error:
            if not self._would_be_narrow(name, is_cast, args, kwargs):
                raise
            result = _ops.run_in_float32(name, func, args, kwargs)
            step = Step(
                "compute", self.module, op=name, why=f"in 16 bits it raises: {_gist(error)}"
            )
            self._seen.repairs[step] = None
        self._note(site, args[0] if name == "__setitem__" else result, floats)
        if is_cast and floats and self._seen.narrow.get(site) and not is_narrow(floats[0].dtype):
            with unobserved():
                peaks = self._seen.cast_peaks
                peaks[site] = max(peaks.get(site, 0.0), extent(floats[0])[0])
        return result

    def run_product(self, product: Product, number: int) -> Any:
        site, seen, plain = self.site(PRODUCT), self._seen, self._plain
        self._note_strict(_ops.floats_in(product.args, product.kwargs))
        treatment = self.treatment(number)
        is_wide = not any(is_narrow(operand.dtype) for operand in product.operands)
        if is_wide and treatment is None and plain and site in self._narrow:
            why = "an earlier step widens them, and the product should stay on 16 bits"
            label = plain.label(self.module, number)
            seen.repairs[Step("round", self.module, product=label, why=why)] = None
            treatment = ROUND
        if treatment is None:
            result = super().run_product(product, number)
        else:
            result = treatment.run(product, self.rule.dtype)
        if not (treatment.wide_operands if treatment else is_wide):
            seen.narrow_products.add(site)
        for operand in product.operands:
            if isinstance(operand if operand._base is None else operand._base, Parameter):
                if (weight := (operand.data_ptr(), operand.stride())) in self._weights:
                    seen.loops.add(self.module)
                self._weights.add(weight)
        self._note(site, result, [])
        return result

    def _note_strict(self, operands: Sequence[Tensor]) -> None:
        self._seen.strict.add(self.module)
        if _ops.is_mixed(operands):
            self._seen.guarded.add(self.module)

    @staticmethod
    def _would_be_narrow(
        name: str, is_cast: bool, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> bool:
        dtypes = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.dtype)]
        dtypes += [t.dtype for t in _ops.floats_in(args[1:] if is_cast else args, kwargs)]
        return name in ("half", "bfloat16") or any(map(is_narrow, dtypes))

    def _note(self, site: Site, result: Any, operands: Sequence[Tensor]) -> None:
        results = _ops.floats_in([result], {})
        if not results:
            return
        self._seen.narrow[site] = self._seen.narrow.get(site, False) or is_narrow(results[0].dtype)
        if self._plain is not None and "empty" not in site[1] and site[1] not in _ops.EXACT:
            with unobserved():
                if any(extent(t)[1] for t in results if not _is_view_of(t, operands, site[1])):
                    self._seen.broken[site] = None


def _is_view_of(result: Tensor, operands: Sequence[Tensor], name: str) -> bool:
    return not _ops.is_in_place(name, {}) and any(shares_memory(result, t) for t in operands)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if not (numeric([first]) and numeric([second])):
        return False
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0][:120]
