"""The function under test, seen as a map from flat vectors to one flat vector.

Everything that touches the user's function and tensors is here. The rest of the checker sees only
float64 vectors on the CPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ._precision import TARGETS, Precision

# A copy keeps its storage offset modulo this many elements, and so its alignment.
_ALIGNMENT = 64


class BackwardError(Exception):
    """The backward under test raised the exception that is this one's cause."""


def widen(tensor: Tensor) -> Tensor:
    # In two steps, since the device may have no float64.
    return tensor.detach().cpu().double().reshape(-1)


def unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(position // math.prod(shape[d + 1 :]) % shape[d] for d in range(len(shape)))


def _copier(like: Tensor) -> Callable[[Tensor], Tensor]:
    """A differentiable copy into `like`'s layout, on which a kernel's code path may depend."""
    if like.layout != torch.strided or like.numel() == 0:
        return torch.clone
    offset = int(like.storage_offset()) % _ALIGNMENT
    if like.is_contiguous() and offset == 0:
        return lambda value: value.clone(memory_format=torch.contiguous_format)
    span = 1
    for stride, size in sorted(zip(like.stride(), like.shape, strict=True)):
        if size > 1 and stride < span:  # Elements that share memory could not move one by one.
            return lambda value: value.clone(memory_format=torch.contiguous_format)
        span += (size - 1) * stride
    layout = like.shape, like.stride(), offset
    return lambda value: value.new_zeros(offset + span).as_strided(*layout).copy_(value)


def _floating_outputs(result: Any) -> dict[int, Tensor]:
    outputs = {}
    leaves = [result] if isinstance(result, Tensor) else pytree.tree_leaves(result)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
            dense = leaf if leaf.layout == torch.strided else leaf.to_dense()
            outputs[position] = (
                torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
            )
    return outputs


@dataclass(frozen=True)
class Call:
    """A function of a list of tensors, with the tensors and their names."""

    function: Callable[[Sequence[Tensor]], Any]
    names: list[str]
    tensors: list[Tensor]

    @classmethod
    def bind(cls, fn: Callable[..., Any], args: tuple[Any, ...]) -> "Call":
        """Gather the tensors nested in `args`, then a module's parameters and buffers."""
        paths, structure = pytree.tree_flatten_with_path(args)
        slots = [slot for slot, (_, leaf) in enumerate(paths) if isinstance(leaf, Tensor)]
        state: dict[str, Tensor] = {}
        if isinstance(fn, torch.nn.Module):
            state = {**dict(fn.named_parameters()), **dict(fn.named_buffers())}
        nested = len(paths) != len(args) or any(len(path) > 1 for path, _ in paths)

        def function(tensors: Sequence[Tensor]) -> Any:
            leaves = [leaf for _, leaf in paths]
            for slot, tensor in zip(slots, tensors, strict=False):
                leaves[slot] = tensor
            rebuilt = pytree.tree_unflatten(leaves, structure) if nested else tuple(leaves)
            if isinstance(fn, torch.nn.Module):
                values = dict(zip(state, tensors[len(slots) :], strict=True))
                return torch.func.functional_call(fn, values, rebuilt)
            return fn(*rebuilt)

        return cls(
            function,
            [f"inputs{pytree.keystr(paths[slot][0])}" for slot in slots] + list(state),
            [paths[slot][1] for slot in slots] + list(state.values()),
        )


@dataclass(frozen=True)
class Evaluation:
    """One call of the function, with its graph."""

    leaves: list[Tensor]
    outputs: list[Tensor]

    def values(self) -> Tensor:
        parts = [widen(output) for output in self.outputs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def write(self, row: Tensor) -> None:
        """`values`, straight into `row`: this runs for every sample."""
        if len(self.outputs) == 1 and self.outputs[0].is_cpu:
            row.copy_(self.outputs[0].detach().reshape(-1))
        else:
            row.copy_(self.values())

    def cotangents(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split([output.numel() for output in self.outputs])
        return [
            part.to(output.dtype, copy=True).to(output.device).view(output.shape)
            for part, output in zip(parts, self.outputs, strict=True)
        ]

    def backward(self, weights: Tensor, slots: Sequence[int]) -> list[Tensor | None]:
        """Flat gradients of `weights . outputs`; None for a tensor that the graph omits."""
        leaves = [self.leaves[slot] for slot in slots]
        gradients = _grad(self.outputs, leaves, self.cotangents(weights), create_graph=False)
        return [None if g is None else widen(g) for g in gradients]


def _grad(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    *,
    create_graph: bool,
) -> list[Tensor | None]:
    live = [k for k, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return [None] * len(inputs)
    try:
        gradients = torch.autograd.grad(
            [outputs[k] for k in live],
            inputs,
            [cotangents[k] for k in live],
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise BackwardError(f"{type(error).__name__}: {error}") from error
    return [g if g is None or g.layout == torch.strided else g.to_dense() for g in gradients]


class Subject:
    """Calls a function on fresh copies of its tensors, so that it can change none of them."""

    def __init__(self, call: Call, *, positions: Sequence[int] | None = None) -> None:
        """`positions` picks the outputs to check. The default is those that require grad."""
        self.call = call
        self.calls = 0
        self.slots = [k for k, t in enumerate(call.tensors) if t.requires_grad and t.numel()]
        self._copiers = [_copier(tensor) for tensor in call.tensors]
        self._leaves = [t.detach().requires_grad_(t.requires_grad) for t in call.tensors]

        outputs = self._run(self._leaves)
        if positions is None:
            positions = [k for k, output in outputs.items() if output.requires_grad] or [*outputs]
        self.positions = [k for k in positions if k in outputs]
        self.unchecked = [k for k in outputs if k not in positions]
        self.base = Evaluation(self._leaves, [outputs[k] for k in self.positions])
        for output in self.base.outputs:
            if output.dtype not in TARGETS:
                raise TypeError(f"gradcheck: cannot check an output of dtype {output.dtype}")
        self.size = sum(output.numel() for output in self.base.outputs)
        # A copy, since a kernel may write every result to one workspace.
        self.values = self.base.values().clone() if self.positions else torch.empty(0)

    def _run(self, leaves: Sequence[Tensor]) -> dict[int, Tensor]:
        self.calls += 1
        copies = [copy(leaf) for copy, leaf in zip(self._copiers, leaves, strict=True)]
        return _floating_outputs(self.call.function(copies))

    def _evaluate(self, leaves: list[Tensor]) -> Evaluation | None:
        outputs = self._run(leaves)
        for position, base in zip(self.positions, self.base.outputs, strict=True):
            if position not in outputs or outputs[position].shape != base.shape:
                return None
        return Evaluation(leaves, [outputs[k] for k in self.positions])

    def repeat(self) -> Evaluation | None:
        """The same call again; None if the outputs changed shape."""
        return self._evaluate(self._leaves)

    def at(self, slot: int, point: Tensor) -> Evaluation | None:
        """The call with one tensor replaced; None if that is outside the function's domain."""
        leaves = list(self._leaves)
        leaves[slot] = point.requires_grad_()
        try:
            return self._evaluate(leaves)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # The user's own point was accepted, so this one was refused by value.
            return None

    def precision(self, slot: int) -> Precision:
        return Precision.of(self.call.tensors[slot].dtype, *(o.dtype for o in self.base.outputs))

    def locate(self, position: int) -> tuple[int, tuple[int, ...]]:
        """The output, and the index in it, of a position in the flat vector."""
        for number, output in zip(self.positions, self.base.outputs, strict=True):
            if position < output.numel():
                return number, unravel(position, output.shape)
            position -= output.numel()
        raise IndexError(position)

    def derivative(self, weights: Tensor) -> "Subject":
        """The backward as a function of the inputs and of `grad_outputs`, which are `weights`."""
        count = len(self.call.tensors)
        cotangents = [cotangent.requires_grad_() for cotangent in self.base.cotangents(weights)]

        def function(tensors: Sequence[Tensor]) -> list[Tensor]:
            copies = [copy(t) for copy, t in zip(self._copiers, tensors, strict=False)]
            outputs = _floating_outputs(self.call.function(copies))
            inputs = [tensors[slot] for slot in self.slots]
            gradients = _grad(
                [outputs[k] for k in self.positions], inputs, tensors[count:], create_graph=True
            )
            return [
                torch.zeros_like(tensor) if gradient is None else gradient
                for tensor, gradient in zip(inputs, gradients, strict=True)
            ]

        names = self.call.names + [f"grad_outputs[{k}]" for k in self.positions]
        call = Call(function, names, self.call.tensors + cotangents)
        return Subject(call, positions=range(len(self.slots)))


def random_weights(size: int, generator: torch.Generator) -> Tensor:
    """Cotangents of either sign, from 8/16 to 15/16: exact in every dtype.

    The first is negative, so that even a scalar output's is far from the default of 1.
    """
    draws = torch.randint(16, (size,), generator=generator, device="cpu").double()
    draws[:1] %= 8
    return torch.where(draws < 8, -8 - draws, draws) / 16
