"""Op calls as the dispatcher sees them. The only use of torch's private dispatch API."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .._core.tensors import is_plain


@dataclasses.dataclass(frozen=True)
class _Schema:
    name: str
    defaults: dict[str, Any]  # For every argument, in order.
    written: tuple[str, ...]
    is_view: bool
    is_random: bool
    is_only_composite: bool


@functools.lru_cache(maxsize=4096)  # Reading a schema takes longer than a small op does.
def _schema_of(op: Any) -> _Schema:
    schema = getattr(op, "_schema", None)  # Higher-order ops have none.
    declared = schema.arguments if schema else []
    defaults = {a.name: a.default_value for a in declared}
    aliased = [a for a in declared if a.alias_info is not None]
    written = tuple(a.name for a in aliased if a.alias_info.is_write)
    tags = getattr(op, "tags", ())
    # Our own random ops draw from a `seed` argument, not from a generator.
    has_seed = op.namespace == "precise" and "seed" in defaults
    return _Schema(
        schema.name.partition("::")[2] if schema else op.name(),
        defaults,
        written,
        is_view=torch.Tag.inplace_view in tags or (bool(aliased) and not written),
        is_random=torch.Tag.nondeterministic_seeded in tags or has_seed,
        is_only_composite=_is_only_composite(op),
    )


def _tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """`tensors_in` for an op's arguments, which hold tensors in lists and tuples only."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors_among(value)
    return found


class Call:
    """One call of one op, below autocast and autograd."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.operands = _tensors_among([*args, *kwargs.values()])
        self.namespace: str = op.namespace
        schema = _schema_of(op)
        self.name, self.is_view, self.is_random = schema.name, schema.is_view, schema.is_random
        self.arguments = schema.defaults | dict(zip(schema.defaults, args, strict=False)) | kwargs
        self.written = _tensors_among(self.arguments[name] for name in schema.written)

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def results(self, returned: Any) -> list[Tensor]:
        """The tensors that the call gave values to."""
        return self.written or _tensors_among([returned])

    @property
    def is_cast(self) -> bool:
        return (self.namespace, self.name) in {("aten", "_to_copy"), ("precise", "cast")}

    def __str__(self) -> str:
        return f"{self.namespace}.{self.name}"


class Interceptor(TorchDispatchMode):
    """While it is entered, `handler` runs each op call and returns its result."""

    supports_higher_order_operators = True

    def __init__(self, handler: Callable[[Call], Any]) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # A traced model runs eagerly, and skipping would import the compiler.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        if _schema_of(func).is_only_composite and all(map(is_plain, call.operands)):
            # Autograd takes such ops apart before they get here, but inference mode skips it.
            with self:
                return func._op_dk(_COMPOSITE, *call.args, **call.kwargs)
        if not torch._C._len_torch_function_stack():
            return self._handler(call)
        with torch._C.DisableTorchFunction():  # The op came from C++, past the function modes.
            return self._handler(call)


class FunctionInterceptor(TorchFunctionMode):
    """Above autocast and autograd: `handler(func, args, kwargs)` runs each torch function."""

    def __init__(self, handler: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._handler(func, args, kwargs or {})


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _is_only_composite(op: Any) -> bool:
    return (
        op.namespace not in ("prim", "higher_order")
        and op.has_kernel_for_dispatch_key(_COMPOSITE)
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    )


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A region that no mode sees, the model's own included."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
