"""Seeing each op before it runs, below autocast and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .nested import tensors_in


class Observer(TorchDispatchMode):
    """While it is entered, `observe` is called with each op, its arguments and its keywords."""

    supports_higher_order_operators = True

    def __init__(self, observe: Callable[[Any, Sequence[Any], dict[str, Any]], None]) -> None:
        super().__init__()
        self._observe = observe

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._observe(func, args, kwargs)
        return func(*args, **kwargs)


def written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that the op declares that it writes to."""
    schema = getattr(op, "_schema", None)  # Higher-order ops have none.
    if schema is None or not schema.is_mutable:
        return []
    return tensors_in(
        [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


def read(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values the op may use: not those that it views, or takes the shape of."""
    name = op.name().partition("::")[2].partition(".")[0]
    if getattr(op, "is_view", False) or name.startswith("new_") or name.endswith("_like"):
        return []
    return tensors_in((args, kwargs))
