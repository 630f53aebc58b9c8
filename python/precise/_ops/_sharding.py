"""The terms in which an op says how it may be sharded.

Note [Sharding rules]
The argument `x`, or else the first, leads: it stays where it is, and the other operands come to it.
A rule describes the op on one mesh dimension. It is given the dimension of the leader that is
sharded there (None for none), and the op's positional arguments with shapes in place of tensors.
It returns how each output, and then each argument, is placed: by its sharded dimension, None for
replicated, or PARTIAL for a sum over ranks. Arguments that it leaves off the end are replicated.

If the leader is a list of tensors, the rule is asked once for each of them, and is given that
tensor's item of every list.
"""

from collections.abc import Sequence

PARTIAL = "partial"

Shape = Sequence[int]
Place = int | str | None
Placed = tuple[list[Place], list[Place]]


def broadcast(dim: int | None, x: Shape, operands: Sequence[Shape | None]) -> list[Place]:
    """Operands that broadcast to `x` are sharded with it only if they vary along `dim`."""

    def place(operand: Shape | None) -> Place:
        if dim is None or operand is None:
            return None
        own = dim - len(x) + len(operand)
        return own if own >= 0 and operand[own] != 1 else None

    return [place(operand) for operand in operands]


def grads(dim: int | None, operands: Sequence[Place]) -> list[Place]:
    """Each rank has only its own shard's part of a replicated operand's gradient."""
    return [PARTIAL if dim is not None and place is None else place for place in operands]


def unless_last(dim: int | None, x: Shape) -> int | None:
    return None if dim == len(x) - 1 else dim
