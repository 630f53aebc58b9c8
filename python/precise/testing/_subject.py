"""The function under test, seen as a map from flat vectors to one flat vector.

The stages that compare numbers reach the user's function only through here, and see only float64
vectors on the CPU.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ._call import Call, copier, outputs_in
from ._precision import TARGETS, Precision


class BackwardError(Exception):
    """The backward under test raised the exception that is this one's cause."""


def widen(tensor: Tensor) -> Tensor:
    # In two steps, since the device may have no float64.
    return tensor.detach().cpu().double().reshape(-1)


def unravel(position: int, shape: torch.Size) -> tuple[int, ...]:
    return tuple(map(int, torch.unravel_index(torch.tensor(position, device="cpu"), shape)))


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


def grad(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    *,
    retain_graph: bool = True,
    create_graph: bool = False,
) -> list[Tensor | None]:
    """Dense gradients; None for an input that the graph omits."""
    live = [k for k, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return [None] * len(inputs)
    try:
        gradients = torch.autograd.grad(
            [outputs[k] for k in live],
            inputs,
            [cotangents[k] for k in live],
            retain_graph=retain_graph,
            create_graph=create_graph,
            allow_unused=True,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise BackwardError(f"{type(error).__name__}: {error}") from error
    return [g if g is None or g.layout == torch.strided else g.to_dense() for g in gradients]


class Subject:
    """Calls a function on fresh copies of its tensors, so that it can change none of them.

    Args:
        call: The function and its tensors.
        positions: The outputs to check. The default is those that require grad.
        on_call: Told of each call of the function, and of those of any subject made from this one.

    Attributes:
        others: The outputs that are not checked, by position.
        single_use: Whether each backward needs a graph of its own.
    """

    def __init__(
        self,
        call: Call,
        *,
        positions: Sequence[int] | None = None,
        on_call: Callable[[], object] = lambda: None,
    ) -> None:
        self.call = call
        self.calls = 0
        self.single_use = False
        self.slots = [k for k, t in enumerate(call.tensors) if t.requires_grad and t.numel()]
        self.leaves = [t.detach().requires_grad_(t.requires_grad) for t in call.tensors]
        self._on_call = on_call
        self._copiers = [copier(tensor) for tensor in call.tensors]
        self._ignored: list[Tensor] = []

        self.result = self._run(self.copies(self.leaves))
        outputs = outputs_in(self.result)
        floating = [k for k, output in outputs.items() if output.is_floating_point()]
        if positions is None:
            positions = [k for k in floating if outputs[k].requires_grad] or floating
        self.positions = [k for k in positions if k in outputs and outputs[k].is_floating_point()]
        self.base = Evaluation(self.leaves, [outputs.pop(k) for k in self.positions])
        # Copies, here and in `values`, since a kernel may write every result to one workspace.
        self.others = {k: output.detach().clone() for k, output in outputs.items()}
        self.dtypes = {output.dtype for output in self.base.outputs}
        for dtype in self.dtypes - TARGETS.keys():
            raise TypeError(f"gradcheck: cannot check an output of dtype {dtype}")
        self.size = sum(output.numel() for output in self.base.outputs)
        self.values = self.base.values().clone() if self.positions else torch.empty(0)

    def every_output(self) -> dict[int, Tensor]:
        """The values of all the outputs, by position."""
        parts = self.values.split([output.numel() for output in self.base.outputs])
        pairs = zip(self.positions, parts, self.base.outputs, strict=True)
        return {k: part.view(y.shape).to(y.dtype) for k, part, y in pairs} | self.others

    def copies(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """What the function is given in place of `leaves`."""
        return [copy(leaf) for copy, leaf in zip(self._copiers, leaves, strict=True)]

    def _run(self, copies: Sequence[Tensor]) -> object:
        self.calls += 1
        self._on_call()
        return self.call.function(copies)

    def evaluate(
        self, leaves: list[Tensor] | None = None, copies: Sequence[Tensor] | None = None
    ) -> Evaluation | None:
        """One more call; None if the outputs changed shape."""
        leaves = leaves or self.leaves
        outputs = outputs_in(self._run(copies or self.copies(leaves)))
        for position, base in zip(self.positions, self.base.outputs, strict=True):
            if position not in outputs or outputs[position].shape != base.shape:
                return None
        checked = [outputs[k] for k in self.positions]
        if self._ignored:
            checked = [
                y.masked_fill(mask, 0) for y, mask in zip(checked, self._ignored, strict=True)
            ]
        return Evaluation(leaves, checked)

    def again(
        self, leaves: list[Tensor] | None = None, copies: list[Tensor] | None = None
    ) -> Evaluation:
        """A new graph of a call that has been made before."""
        evaluation = self.evaluate(leaves, copies)
        if evaluation is None:
            raise ValueError("gradcheck: fn returned other shapes for the same input values")
        return evaluation

    def at(self, points: Mapping[int, Tensor]) -> Evaluation | None:
        """The call with some tensors replaced; None if that is outside the function's domain."""
        leaves = list(self.leaves)
        for slot, point in points.items():
            leaves[slot] = point.requires_grad_()
        return self.attempt(leaves)

    def attempt(self, leaves: list[Tensor]) -> Evaluation | None:
        """A call that the function may refuse; None if it does."""
        with _unless_refused():
            return self.evaluate(leaves)
        return None

    def moved_to(self, points: Mapping[int, Tensor]) -> "Subject | None":
        """The subject around another point; None if that is outside the function's domain."""
        tensors = list(self.call.tensors)
        for slot, point in points.items():
            tensors[slot] = point.requires_grad_()
        with _unless_refused():
            call = replace(self.call, tensors=tensors)
            moved = Subject(call, positions=self.positions, on_call=self._on_call)
            moved.single_use = self.single_use
            return moved if moved.size else None
        return None

    def backward(
        self, weights: Tensor, slots: Sequence[int], evaluation: Evaluation | None = None
    ) -> list[Tensor | None]:
        """Flat gradients of `weights . outputs`; None for a tensor that the graph omits."""
        evaluation = evaluation or self.base
        if self.single_use:
            evaluation = self.again(evaluation.leaves)
        gradients = grad(
            evaluation.outputs,
            [evaluation.leaves[slot] for slot in slots],
            evaluation.cotangents(weights),
            retain_graph=not self.single_use,
        )
        return [None if g is None else widen(g) for g in gradients]

    def ignore_infinities(self) -> None:
        """From now on, read the outputs that are infinite at this point as zeros."""
        self._ignored = [output.isinf() for output in self.again().outputs]
        self.base = self.again()
        self.values = self.base.values().clone()

    @property
    def has_infinities(self) -> bool:
        return bool(self._ignored)

    def precision(self, slot: int) -> Precision:
        return Precision.of(self.call.tensors[slot].dtype, *self.dtypes)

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
            outputs = outputs_in(self.call.function(self.copies(tensors[:count])))
            inputs = [tensors[slot] for slot in self.slots]
            gradients = grad(
                [outputs[k] for k in self.positions], inputs, tensors[count:], create_graph=True
            )
            return [
                torch.zeros_like(tensor) if gradient is None else gradient
                for tensor, gradient in zip(inputs, gradients, strict=True)
            ]

        names = self.call.names + [f"grad_outputs[{k}]" for k in self.positions]
        call = Call(function, names, self.call.tensors + cotangents, self.call.arguments)
        return Subject(call, positions=range(len(self.slots)), on_call=self._on_call)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """The user's own point was accepted, so an exception at another refuses it by its value."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception:
        pass


def random_weights(size: int, generator: torch.Generator) -> Tensor:
    """Cotangents of either sign, from 8/16 to 15/16: exact in every dtype.

    The first is negative, so that even a scalar output's is far from the default of 1.
    """
    draws = torch.randint(16, (size,), generator=generator, device="cpu").double()
    draws[:1] %= 8
    return torch.where(draws < 8, -8 - draws, draws) / 16
