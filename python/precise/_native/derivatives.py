"""Autograd for the ops without a binary.

As in the binary, an op's gradient is one call of its backward op, whose schema says what to save
and pass. An op that has none is a cast. Higher derivatives and forward mode come from
differentiating the decompositions.
"""

from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from .._ops import OPS, Op
from .checked import checked_formula

_BELOW_AUTOGRAD = torch._C._after_ADInplaceOrView_keyset


def below_autograd(op: Op, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return op.overload.redispatch(keys & _BELOW_AUTOGRAD, *args, **kwargs)


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _is_tracked(tensor: Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or _has_tangent(tensor)


def _with_tangent_in_own_dtype(argument: Any) -> Any:
    """A 0-d tensor times a number gets a float64 tangent, which a matrix product would refuse."""
    if not isinstance(argument, Tensor):
        return argument
    primal, tangent = forward_ad.unpack_dual(argument)
    if tangent is None or tangent.dtype == primal.dtype:
        return argument
    return forward_ad.make_dual(primal, OPS["cast"].overload(tangent, primal.dtype))


def refuse_if_tracked(op: Op, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """The autograd kernel of an op that works in place."""
    arguments = op.named(args, kwargs)
    for name in op.mutated:
        if any(map(_is_tracked, arguments[name])):
            raise RuntimeError(
                f"precise::{op.name}: it has no derivative and writes to {name}, which requires "
                "grad. Call it under torch.no_grad()."
            )
    with torch._C._AutoDispatchBelowAutograd():
        return op.overload.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


def kernel(op: Op, keys: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    if not any(map(_is_tracked, tensors)):
        return below_autograd(op, keys, args, kwargs)
    if op.name.endswith("_backward") or (_backward_of(op) and any(map(_has_tangent, tensors))):
        return checked_formula(op, *map(_with_tangent_in_own_dtype, args), **kwargs)
    with enable_single_level_autograd_function():
        return _Precise.apply((op, keys, kwargs), *args)  # type: ignore[attr-defined]


def _backward_of(op: Op) -> Op | None:
    return OPS.get(f"{op.name}_backward")


def _inputs(op: Op) -> list[str]:
    """The tensor arguments, in the order of the backward op's results."""
    return [argument.name for argument in op.arguments if "Tensor" in str(argument.type)]


# Inside the dispatcher, `torch.func` has already picked one of its levels. `autograd.Function`
# would try to handle them all again; its base class serves just the current one.
class _Precise(torch.autograd.function._SingleLevelFunction):
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @staticmethod
    def forward(ctx: Any, call: tuple[Op, Any, dict[str, Any]], *args: Any) -> Any:
        op, keys, kwargs = call
        # `apply` has turned both modes off, but the levels of `torch.func` below need them.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            result = below_autograd(op, keys, args, kwargs)
        arguments = op.named(args, kwargs)
        ctx.op, ctx.dtype, ctx.names = op, result.dtype, list(arguments)[: len(args)]
        ctx.options = {name: value for name, value in arguments.items() if name not in _inputs(op)}
        for name in _inputs(op):
            ctx.options[f"{name}_dtype"] = getattr(arguments[name], "dtype", None)
        if backward := _backward_of(op):
            needed = {a.name: str(a.type) == "Tensor" for a in backward.arguments}
            x, *others = _inputs(op)
            # Where the backward op can do without x, only the others' gradients need it.
            if not needed[x] and not any(
                getattr(arguments[name], "requires_grad", False)
                for name in others
                if name in needed
            ):
                arguments[x] = None
            ctx.saved_names = [name for name in _inputs(op) if name in needed]
            ctx.save_for_backward(*(arguments[name] for name in ctx.saved_names))
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        wanted = dict(zip(ctx.names, ctx.needs_input_grad[1:], strict=True))
        if grad is None:
            grads = {}
        elif backward := _backward_of(ctx.op):
            known = ctx.options | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
            mask = [wanted.get(name, False) for name in _inputs(ctx.op)]
            known |= {"grad_output": grad, "output_mask": mask}
            results = backward.overload(*(known[argument.name] for argument in backward.arguments))
            grads = dict(zip(_inputs(ctx.op), results, strict=True))
        else:
            dtype = ctx.options["x_dtype"]
            grads = {"x": grad if grad.dtype == dtype else OPS["cast"].overload(grad, dtype)}
        return None, *(grads.get(name) for name in ctx.names)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *others: None) -> Any:  # type: ignore[override]
        with forward_ad._set_fwd_grad_enabled(True):
            return OPS["cast"].overload(tangent, ctx.dtype)
