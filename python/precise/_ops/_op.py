"""What Python knows about an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ._sharding import Placed

Grads = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Op:
    """One entry of `torch.ops.precise`. A backward op is an entry of its own.

    Attributes:
        schema: As the binary declares it.
        decomposition: The op in ATen ops. It takes the schema's arguments and defaults, and gives
            the op's dtypes and layouts. Exporters and machines without a compiler run it.
        check: Takes the same arguments, and raises the errors that the binary would. Machines
            without a compiler run it before the decomposition.
        batching: The rule for `torch.vmap`, as `torch.library.register_vmap` takes it. Its
            arguments have passed `check`.
        sharding: The rule for DTensor and jagged tensors. See Note [Sharding rules].
        function: The typed and documented way to call it. A backward op has none.
        reference: `function` in plain PyTorch, written to be read. A backward op has none.
        fused: The formula for Inductor to fuse with pointwise work next to the op, if that beats
            the kernel. It returns NotImplemented for arguments where it does not.
        narrowed: The arguments that autocast casts to its dtype. The others keep theirs.
        random: Whether results carry noise, so that a second run in other dtypes is no check.
        composite: Whether the binary leaves other devices than the CPU and CUDA to `decomposition`.
    """

    schema: str
    decomposition: Callable[..., Any]
    check: Callable[..., object]
    batching: Callable[..., Any]
    sharding: Callable[..., Placed]
    function: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None
    fused: Callable[..., Any] | None = None
    narrowed: tuple[str, ...] = ()
    random: bool = False
    composite: bool = False

    @property
    def name(self) -> str:
        return self.schema.partition("(")[0]

    @property
    def overload(self) -> Any:
        """The dispatcher's op. Only this needs the ops to be defined."""
        return getattr(torch.ops.precise, self.name).default

    @cached_property
    def arguments(self) -> list[torch.Argument]:
        return torch._C.parse_schema(self.schema).arguments

    @cached_property
    def mutated(self) -> tuple[str, ...]:
        """The arguments that the op writes to."""
        return tuple(a.name for a in self.arguments if a.alias_info and a.alias_info.is_write)

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name and in order, with the defaults that the dispatcher drops."""
        return {
            a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default_value)
            for i, a in enumerate(self.arguments)
        }


def publish(namespace: dict[str, Any]) -> None:
    """Names a module's functions after their public place, which is what pickles then store."""
    for name in namespace["__all__"]:
        function = namespace[name]
        function.__module__ = namespace["__name__"]
        function.__name__ = function.__qualname__ = name
