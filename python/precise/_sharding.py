"""Sharding rules for DTensor. `x` stays where it is, and the small operands come to it.

torch's `register_sharding` will not do: it picks among strategies by cost, so it may gather `x`,
and its cache ignores `output_mask` and which parameters are None. The private API under it is
therefore used here, and only here.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ._import_hook import when_imported

# A rule describes the op on one mesh dimension. It is given the dimension of its first argument
# that is sharded there (None for none), and the op's arguments with shapes in place of tensors.
# It returns how each output, and then each leading argument, is placed: by its sharded dimension,
# None for replicated, or _PARTIAL for a sum over ranks.
_PARTIAL = "partial"
_Shape = Sequence[int]
_Placed = int | str | None
_Plan = tuple[list[_Placed], list[_Placed]]


def _broadcast(dim: int | None, x: _Shape, operands: Sequence[_Shape | None]) -> list[_Placed]:
    """Operands that broadcast to `x` are sharded with it only if they vary along `dim`."""

    def placed(operand: _Shape | None) -> _Placed:
        if dim is None or operand is None:
            return None
        own = dim - len(x) + len(operand)
        return own if own >= 0 and operand[own] != 1 else None

    return [placed(operand) for operand in operands]


def _grads(dim: int | None, operands: list[_Placed]) -> list[_Placed]:
    """Each rank has only its own shard's part of a replicated operand's gradient."""
    return [_PARTIAL if dim is not None and placed is None else placed for placed in operands]


def _unless_last(dim: int | None, x: _Shape) -> int | None:
    return None if dim == len(x) - 1 else dim


def _cast(dim: int | None, x: _Shape, *_: Any) -> _Plan:
    return [dim], [dim]


def _srelu(dim: int | None, x: _Shape, *parameters: _Shape | None) -> _Plan:
    return [dim], [dim, *_broadcast(dim, x, parameters)]


def _srelu_backward(dim: int | None, grad: _Shape, x: _Shape, *arguments: Any) -> _Plan:
    parameters = _broadcast(dim, x, arguments[:4])
    return [dim, *_grads(dim, parameters)], [dim, dim, *parameters]


def _rotary(dim: int | None, x: _Shape, cos: _Shape, sin: _Shape, *_: Any) -> _Plan:
    dim = _unless_last(dim, x)
    return [dim], [dim, *_broadcast(dim, x, [cos, sin])]


def _rotary_backward(dim: int | None, grad: _Shape, x: _Shape | None, *arguments: Any) -> _Plan:
    dim = _unless_last(dim, grad)
    tables = _broadcast(dim, grad, arguments[:2])
    return [dim, *_grads(dim, tables)], [dim, dim, *tables]


def _linear(dim: int | None, x: _Shape, *_: Any) -> _Plan:
    dim = _unless_last(dim, x)  # Partial products would each be rounded.
    return [dim], [dim, None, None]


def _linear_backward(dim: int | None, grad: _Shape, *_: Any) -> _Plan:
    dim = _unless_last(dim, grad)
    return [dim, *_grads(dim, [None, None])], [dim, dim, None]


_RULES: dict[str, Callable[..., _Plan]] = {
    "cast": _cast,
    "srelu": _srelu,
    "srelu_backward": _srelu_backward,
    "rotary": _rotary,
    "rotary_backward": _rotary_backward,
    "linear": _linear,
    "linear_backward": _linear_backward,
}


def _register() -> None:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec
    from torch.distributed.tensor._op_schema import OpSpec, OpStrategy, RuntimeSchemaInfo

    def placement(placed: _Placed) -> Any:
        if isinstance(placed, int):
            return Shard(placed)
        return Partial() if placed == _PARTIAL else Replicate()

    def strategy(name: str, schema: Any) -> OpStrategy:
        specs = {
            i: argument.strategies[0].output_spec
            for i, argument in enumerate(schema.args_schema)
            if isinstance(argument, OpStrategy)
        }
        arguments = [specs[i].shape if i in specs else a for i, a in enumerate(schema.args_schema)]
        # A backward op follows x if it has it, and otherwise the gradient.
        x = specs[1] if name.endswith("_backward") and 1 in specs else specs[0]
        plans = [
            _RULES[name](p.dim if type(p) is Shard else None, *arguments) for p in x.placements
        ]
        outputs, inputs = (list(zip(*side, strict=True)) for side in zip(*plans, strict=True))

        def spec(placed: Sequence[_Placed]) -> DTensorSpec:
            return DTensorSpec(x.mesh, tuple(map(placement, placed)))

        output_specs: Any = spec(outputs[0])
        if len(outputs) > 1:
            masked = zip(outputs, arguments[-1], strict=True)
            output_specs = tuple(spec(placed) if wanted else None for placed, wanted in masked)
        return OpStrategy([OpSpec(output_specs, [spec(inputs[i]) for i in specs])])

    for name in _RULES:
        DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
            getattr(torch.ops.precise, name).default,
            partial(strategy, name),
            RuntimeSchemaInfo(static_argnum=1, static_kwargkey=["out_dtype"]),  # the cache's key
        )


def _register_or_warn() -> None:
    try:
        _register()
    except (ImportError, AttributeError, TypeError) as error:
        # This runs inside torch's own import, which must not fail on our account.
        warnings.warn(
            f"precise's ops cannot take DTensors on torch {torch.__version__}: {error}",
            RuntimeWarning,
            stacklevel=1,
        )


def register() -> None:
    """Registers the rules once DTensor is imported, which takes too long to do for everyone."""
    when_imported("torch.distributed.tensor", _register_or_warn)
