"""What a planned model does as it runs.

Note [A guard for each call]
A step lets a float32 value into a 16-bit model, and type promotion carries it on. Somewhere it
meets a product, which must round it, or an op that takes one dtype only. These are functions in
code that we do not own, so a module's `forward` runs under a `Guard`, a torch function mode.

A guard sees the module's own ops and none of its children's: each child takes its parent's guard
off while it runs. So a module behaves the same whoever calls it, as generation and checkpointing
need, and its products can be told apart by counting them.

A guard costs about a microsecond for each op. A repeated module that was seen not to need one is
*trusted* to run without, unless it is handed more float32 arguments than it was seen with.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core import autocast
from .._core.nested import map_tensors
from . import _ops
from ._fused import UNFUSED
from ._products import FORMS, Product, read_product, sum_in_float32

_LINEAR_FORWARD = nn.Linear.forward
_NOTICED = {*FORMS, *_ops.STRICT, *_ops.STRICT_WRITES, *UNFUSED}


class Treatment:
    """How one product runs. By default, on 16-bit operands with a 16-bit result."""

    def __init__(self) -> None:
        self.wide_operands = False
        self.wide_result = False
        self.exponents: tuple[int, ...] = ()
        # Not a buffer, which `to_empty` would wipe and a cast would round.
        self.offset: Tensor | None = None

    @property
    def only_widens_result(self) -> bool:
        return self.wide_result and not (self.wide_operands or self.exponents)

    def run(self, product: Product, dtype: torch.dtype) -> Any:
        if self.wide_operands:
            return self.add_offset(_run_wide(product))
        operands, total = list(product.operands), 0
        for index, exponent in enumerate(self.exponents[: len(operands)]):
            if exponent and index in product.scalable:
                operands[index] = operands[index] * 2.0**exponent
                total += exponent
        operands = [t if t.dtype == dtype else t.to(dtype) for t in operands]
        if not (self.wide_result and product.scalable):
            return product.run(operands, None if product.bias is None else product.bias.to(dtype))
        if product.has_kernel and not total:
            return self.add_offset(product.sum_wide(operands, product.bias))
        run = product.sum_wide if product.has_kernel else product.run
        result = run(operands, None).float()
        result = result * 2.0**-total if total else result
        return self.add_offset(product.add_bias(result, product.bias))

    def run_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The offset joins the bias, which saves a pass over a result as large as the logits."""
        offset = self.offset
        if offset is None:
            return sum_in_float32(x, weight, bias)
        if offset.shape == weight.shape[:1] and offset.device == weight.device:
            return sum_in_float32(x, weight, offset if bias is None else offset + bias)
        return self.add_offset(sum_in_float32(x, weight, bias))

    def add_offset(self, result: Any) -> Any:
        offset = self.offset
        # A branch that planning did not take may have put another product in this one's place.
        if offset is None or not (
            result.dim() >= offset.dim() and result.shape[-offset.dim()] == offset.shape[0]
        ):
            return result
        if offset.device != result.device:
            offset = offset.to(result.device)
            if type(offset) is Tensor and not (offset.is_meta or torch.compiler.is_compiling()):
                self.offset = offset
        return result + offset


def _run_wide(product: Product) -> Any:
    dtype = _ops.widest(product.operands)
    if product.has_kernel and dtype == torch.float32:
        return product.sum_wide(product.operands, product.bias)
    bias = None if product.bias is None else product.bias.to(dtype)
    with autocast.off(product.operands):
        return product.run([operand.to(dtype) for operand in product.operands], bias)


ROUND = Treatment()
ANY = 1000  # The trust in a module whose own ops take any mixture of dtypes.


class Rule:
    """The steps that concern one module, as a wrapper of its `forward`.

    Stored pickles name this class and `Treatment`.

    Attributes:
        products: By the product's number; the entry for None serves all others.
        wide_ops: The names of the functions that compute in float32.
        wide_inputs: If not None, inputs are rounded to `dtype` except these, by name or position.
        trusted: If not None, the most float32 arguments with which the module needs no guard.
        make_guard: Lets the planner listen in.
    """

    make_guard: Callable[..., Guard] | None = None

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.products: dict[int | None, Treatment] = {}
        self.wide_ops: tuple[str, ...] = ()
        self.wide_inputs: tuple[str | int, ...] | None = None
        self.trusted: int | None = None

    def __call__(
        self, module: nn.Module, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        outer = _take_off_guard() if torch._C._len_torch_function_stack() else None
        try:
            if self.wide_inputs is not None:
                args = [self._convert(key, value) for key, value in enumerate(args)]
                kwargs = {key: self._convert(key, value) for key, value in kwargs.items()}
            # Most modules that run are torch's own Linear, whose one op needs no guard to find.
            is_linear = getattr(forward, "func", None) is _LINEAR_FORWARD
            if is_linear and len(args) == 1 and self.make_guard is None:
                return self._run_linear(args[0], module.weight, module.bias)
            if self.trusted == ANY or (
                self.trusted is not None and count_wide(args, kwargs) <= self.trusted
            ):
                return forward(*args, **kwargs)
            guard = Guard(self) if self.make_guard is None else self.make_guard(self, args, kwargs)
            with guard:
                try:
                    return forward(*args, **kwargs)
                except KeyboardInterrupt:  # It may have come while a child had the guard off.
                    if torch._C._len_torch_function_stack():
                        _take_off_guard()
                    torch._C._push_on_torch_function_stack(guard)
                    raise
        finally:
            if outer is not None:
                torch._C._push_on_torch_function_stack(outer)

    def _run_linear(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        """What a guard would do, with the two common cases first."""
        dtype, treatment = self.dtype, self.products.get(0) or self.products.get(None)
        if weight.dtype == dtype and (treatment is None or treatment.only_widens_result):
            if x.dtype == torch.float32:
                x = x.half() if dtype == torch.float16 else x.bfloat16()
            if x.dtype == dtype and treatment is not None:
                return treatment.run_linear(x, weight, bias)
            if x.dtype == dtype and (bias is None or bias.dtype == dtype):
                return F.linear(x, weight, bias)
        return Guard(self).handle("linear", F.linear, (x, weight, bias), {})

    def _convert(self, key: str | int, value: Any) -> Any:
        if key in (self.wide_inputs or ()):
            return map_tensors(_ops.widen, value)
        return map_tensors(lambda t: t.to(self.dtype) if t.is_floating_point() else t, value)


def count_wide(args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    count = 0
    for value in (*args, *kwargs.values()):
        for item in value if type(value) is tuple else (value,):
            count += isinstance(item, Tensor) and item.dtype == torch.float32
    return count


def _take_off_guard() -> Guard | None:
    top = torch._C._get_function_stack_at(torch._C._len_torch_function_stack() - 1)
    if isinstance(top, Guard):
        return torch._C._pop_torch_function_stack()
    return None


class Guard(TorchFunctionMode):
    """Applies a rule to the ops of one call of a module. See Note [A guard for each call]."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.products = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = _ops.name_of(func)
        if name in _NOTICED or name in self.rule.wide_ops:
            return self.handle(name, func, args, kwargs or {})
        if name == "unflatten":  # torch.compile cannot trace into the method's `super()`.
            func = torch.unflatten
        return func(*args, **kwargs) if kwargs else func(*args)

    def handle(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in UNFUSED:
            with self:
                return UNFUSED[name](*args, **kwargs)
        product = read_product(name, func, args, kwargs) if name in FORMS else None
        if product is None:
            return self.run_op(name, func, args, kwargs)
        self.products += 1
        return self.run_product(product, self.products - 1)

    def run_op(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in self.rule.wide_ops:
            return _ops.run_in_float32(name, func, args, kwargs)
        if name in _NOTICED and "out_dtype" not in kwargs:
            return _ops.run_strict(name, func, args, kwargs)
        return func(*args, **kwargs)

    def run_product(self, product: Product, number: int) -> Any:
        treatment = self.treatment(number)
        if treatment is not None:
            return treatment.run(product, self.rule.dtype)
        dtype = product.operands[0].dtype
        if _ops.is_mixed(product.operands):
            return ROUND.run(product, self.rule.dtype)
        # Operands that are all wide are so by the model's own wish, or there would be a step.
        return product.run(
            product.operands, None if product.bias is None else product.bias.to(dtype)
        )

    def treatment(self, number: int) -> Treatment | None:
        products = self.rule.products
        return products[number] if number in products else products.get(None)
