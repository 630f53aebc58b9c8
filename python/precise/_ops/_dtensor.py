"""Hands the ops' sharding rules to DTensor.

torch's `register_sharding` will not do: it picks among strategies by cost, so it may gather `x`,
and its cache ignores `output_mask` and which parameters are None. The private API under it is
therefore used here, and only here.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from ._import_hook import when_imported
from ._op import Op
from ._sharding import PARTIAL, Place


def register(ops: Collection[Op]) -> None:
    """Registers the rules once DTensor is imported, which takes too long to do for everyone."""
    failure = "precise's ops cannot take DTensors"
    when_imported("torch.distributed.tensor", partial(_register, ops), failure)


def _register(ops: Collection[Op]) -> None:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import OpSpec, OpStrategy, RuntimeSchemaInfo

    def strategy(op: Op, schema: Any) -> OpStrategy:
        def unwrapped(argument: Any) -> Any:
            if hasattr(argument, "children"):  # a list of tensors
                return [unwrapped(child) for child in argument.children]
            is_tensor = isinstance(argument, OpStrategy)
            return argument.strategies[0].output_spec if is_tensor else argument

        names = (argument.name for argument in op.arguments)
        arguments = dict(zip(names, map(unwrapped, schema.args_schema), strict=False))
        return OpStrategy([OpSpec(*_specs(op, arguments))])

    for op in ops:
        cache_key = RuntimeSchemaInfo(
            static_argnum=1,
            static_kwargkey=[argument.name for argument in op.arguments if argument.kwarg_only],
            needs_pytree=any(str(argument.type) == "List[Tensor]" for argument in op.arguments),
        )
        DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
            op.overload, partial(strategy, op), cache_key
        )


def _specs(op: Op, arguments: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Where the op's outputs will be, and where each of its tensors must be."""
    leader = "x" if arguments.get("x") is not None else next(iter(arguments))
    if not isinstance(arguments[leader], list):
        outputs, inputs = _apply_rule(op, arguments, leader)
        if "output_mask" not in arguments:
            return (outputs[0] if outputs else None), list(inputs.values())
        masked = zip(outputs, arguments["output_mask"], strict=True)
        return tuple(spec if wanted else None for spec, wanted in masked), list(inputs.values())

    count = len(arguments[leader])
    lists = {name: value for name, value in arguments.items() if isinstance(value, list) and value}
    for name, items in lists.items():
        if len(items) != count:
            raise RuntimeError(
                f"precise::{op.name}: {name} must have {count} items like {leader}, "
                f"but got {len(items)}"
            )
    rows = [
        _apply_rule(op, arguments | {name: items[i] for name, items in lists.items()}, leader)[1]
        for i in range(count)
    ]
    return None, [row[name] for name in rows[0] for row in (rows if name in lists else rows[:1])]


def _apply_rule(op: Op, arguments: dict[str, Any], leader: str) -> tuple[list[Any], dict[str, Any]]:
    """See Note [Sharding rules]."""
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

    def placement(place: Place) -> Any:
        if isinstance(place, int):
            return Shard(place)
        return Partial() if place == PARTIAL else Replicate()

    def spec(places: Sequence[Place]) -> DTensorSpec:
        return DTensorSpec(arguments[leader].mesh, tuple(map(placement, places)))

    shapes = [a.shape if isinstance(a, DTensorSpec) else a for a in arguments.values()]
    dims = [p.dim if type(p) is Shard else None for p in arguments[leader].placements]
    outputs, inputs = zip(*(op.sharding(dim, *shapes) for dim in dims), strict=True)
    wanted = {
        name: spec([places[i] if i < len(places) else None for places in inputs])
        for i, (name, argument) in enumerate(arguments.items())
        if isinstance(argument, DTensorSpec)
    }
    for name in op.mutated:
        # DTensor would have the op write to a redistributed copy, and then drop the copy.
        if name in wanted and arguments[name].placements != wanted[name].placements:
            raise RuntimeError(
                f"precise::{op.name}: {name} is written in place, so it must be placed as "
                f"{wanted[name].placements}, but got {arguments[name].placements}"
            )
    return [spec(places) for places in zip(*outputs, strict=True)], wanted
