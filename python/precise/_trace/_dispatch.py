"""Op calls as the dispatcher sees them. The only use of torch's private dispatch API."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .._core.nested import tensors_in
from .._core.tensors import is_plain


class Call:
    """One call of one op, below autocast and autograd."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.operands = tensors_in((args, kwargs))
        self.namespace: str = op.namespace
        schema = getattr(op, "_schema", None)  # Higher-order ops have none.
        self.name: str = schema.name.partition("::")[2] if schema else op.name()
        declared = schema.arguments if schema else []
        given = dict(zip((a.name for a in declared), args, strict=False)) | kwargs
        self.arguments: dict[str, Any] = {
            a.name: given.get(a.name, a.default_value) for a in declared
        }
        aliased = [a for a in declared if a.alias_info is not None]
        self.written = tensors_in([given.get(a.name) for a in aliased if a.alias_info.is_write])
        tags = getattr(op, "tags", ())
        self.is_view = torch.Tag.inplace_view in tags or (bool(aliased) and not self.written)
        # Our own random ops draw from a `seed` argument, not from a generator.
        self.is_random = torch.Tag.nondeterministic_seeded in tags or (
            self.namespace == "precise" and "seed" in self.arguments
        )

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def results(self, returned: Any) -> list[Tensor]:
        """The tensors that the call gave values to."""
        return self.written or tensors_in(returned)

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

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        if _is_only_composite(func) and all(map(is_plain, call.operands)):
            # Autograd takes such ops apart before they get here, but inference mode skips it.
            with self:
                return func._op_dk(_COMPOSITE, *call.args, **call.kwargs)
        with torch._C.DisableTorchFunction():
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
