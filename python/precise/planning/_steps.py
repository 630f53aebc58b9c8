"""One change that a plan makes to the plain cast."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from torch import Tensor

HEADROOM = 4  # A value within this factor of the dtype's limit counts as overflowing.

# For each kind: the fields that say what it does, those that it may add, and its description.
KINDS: dict[str, tuple[tuple[str, ...], tuple[str, ...], str]] = {
    "input": ((), (), "leave this input in float32"),
    "pin": ((), (), "keep in float32"),
    "compute": (("op",), (), "compute {op} in float32"),
    "result": ((), ("product",), "{product} returns float32"),
    "scale": (("exponents",), ("product",), "scale {product}'s operands by {factors} and undo it"),
    "offset": (
        ("tensor", "values"),
        ("product", "checksum"),
        "add to {product} the mean that rounding its weight lost",
    ),
    "operands": ((), ("product",), "{product} takes float32 operands"),
    "widen": ((), (), "widen the module to float32"),
    "round": ((), ("product",), "round {product}'s operands to 16 bits"),
    "narrow": ((), (), "round the module's inputs to 16 bits"),
}


@dataclasses.dataclass(frozen=True)
class Step:
    """A step of a :class:`precise.Plan`. Steps that do the same thing are equal.

    Attributes:
        kind: One of the kinds that docs/plan.md lists.
        where: The qualified name of a module ("" for the model), of a tensor, or of an input.
        op: The name of the torch function that `compute` applies to.
        product: Which of the module's own products, counted from 0. None means all of them.
        exponents: `scale` multiplies each operand by 2 to its exponent.
        tensor: The weight that an offset was measured for.
        checksum: Of that weight's 16-bit values.
        values: The offset.
        why: What was measured.
        extra_bytes: What the step adds to the plain cast's size.
        multiply_adds: The share of the model's multiply-adds that it moves to float32 operands.
    """

    kind: str
    where: str
    op: str | None = None
    product: int | None = None
    exponents: tuple[int, ...] | None = None
    tensor: str | None = None
    checksum: int | None = None
    values: Tensor | None = dataclasses.field(default=None, compare=False, repr=False)
    why: str = dataclasses.field(default="", compare=False)
    extra_bytes: int = dataclasses.field(default=0, compare=False)
    multiply_adds: float = dataclasses.field(default=0.0, compare=False)

    @property
    def what(self) -> str:
        """What the step does, in words."""
        return KINDS[self.kind][2].format(
            op=f"`{self.op}`",
            product="the product" if self.product is None else f"product {self.product}",
            factors=" and ".join(f"2^{e}" if e else "1" for e in self.exponents or ()),
        )

    @property
    def cost(self) -> str:
        """What the step costs, in words."""
        return describe_cost(self.extra_bytes, self.multiply_adds)

    @property
    def family(self) -> tuple[Any, ...]:
        """What the step has in common with its like in the other layers."""
        return self.kind, fold(self.where), self.op, self.product

    def __str__(self) -> str:
        return f"{self.where or '(model)'}: {self.what}. {self.why} ({self.cost})"


def fold(name: str) -> str:
    """`name` with a star for each layer number."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def describe_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def describe_cost(extra_bytes: int, multiply_adds: float) -> str:
    costs = [describe_bytes(extra_bytes)] if extra_bytes else []
    if multiply_adds:
        costs.append(f"{100 * multiply_adds:.3g}% of multiply-adds")
    return ", ".join(costs) or "free"
