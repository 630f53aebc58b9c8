"""A float32 run that notes, for each value, what rounding it would cost and what would spare it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.batches import copy_inputs
from .._core.nested import map_tensors
from .._trace import output_tensors
from . import _ops
from ._apply import parameter_names, set_rules, tensors_of
from ._books import Books, Value, run_with_gradients
from ._charges import Charges
from ._ledger import ALWAYS, Key, Ledger
from ._observe import PRODUCT, Listener, Observations
from ._products import Product
from ._rules import Rule
from ._runs import Runs, twin
from ._survey_ops import survey_op
from ._survey_products import survey_product

_PROBES = 3  # The fewest backward passes, over all batches together.


def survey(runs: Runs, plain: Observations, rounded: set[str]) -> Ledger:
    """Survey every batch. `rounded` names the tensors that the plain cast leaves in 16 bits."""
    model, ledger = twin(runs.model), Ledger()
    generator = torch.Generator().manual_seed(0)
    probes = math.ceil(_PROBES / len(runs.batches))
    runs.forget_reference()  # Planning needs the most memory here.
    for batch in runs.batches:
        with runs.trial(model, grad=True), _saving_as_it_is():
            books = Books(ledger, plain, Charges(generator), runs.dtype)
            _listen(books, model, rounded)
            args, kwargs = _take_inputs(books, parameter_names(model), *runs.arguments(batch))
            with runs.float32():
                outputs = output_tensors(model(*args, **kwargs))
                books.is_over = True
                books.charges.settle(outputs, runs.metric, probes, ledger)
            del books, outputs, args, kwargs
    return ledger


def _saving_as_it_is() -> contextlib.AbstractContextManager[None]:
    """Lets backward use values that were since written to: a rough gradient is enough here."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class _Surveyor(Listener):
    def __init__(
        self, books: Books, module: str, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(module, rule)
        self._books = books
        self._inputs = books.union(_ops.floats_in(args, kwargs))

    def run_op(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._books.is_over or name in ("dim", "size", "numel", "__set__"):
            return func(*args, **kwargs)
        if name == "detach" and args[0].requires_grad:  # It stops gradients, but not errors.
            return run_with_gradients(Tensor.view_as, (args[0], args[0]), {})
        return survey_op(self._books, self.site(name), func, args, kwargs, self._inputs)

    def run_product(self, product: Product, number: int) -> Any:
        if self._books.is_over:
            return product.run(product.operands, product.bias)
        return survey_product(self._books, self.site(PRODUCT), product)


def _listen(books: Books, model: torch.nn.Module, rounded: set[str]) -> None:
    for name, rule in set_rules(model, books.dtype).items():
        rule.make_guard = functools.partial(_Surveyor, books, name)
    for name, tensor in tensors_of(model).items():
        if tensor not in books.values:
            books.values[tensor] = Value(0, name) if name in rounded else Value(ALWAYS)


def _take_inputs(
    books: Books, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    def take(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        with books.measuring():
            tensor = books.tied(_ops.widen(tensor.detach()))
            books.rounds(tensor, books.ledger.bit(Key("input", name)), f"the input {name}")
        return tensor

    args, kwargs = copy_inputs((args, kwargs))
    names = [*names, *map(str, range(len(names), len(args)))]
    return (
        [map_tensors(functools.partial(take, n), a) for n, a in zip(names, args, strict=False)],
        {n: map_tensors(functools.partial(take, n), a) for n, a in kwargs.items()},
    )
