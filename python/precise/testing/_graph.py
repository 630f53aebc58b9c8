"""What an evaluation's autograd graph holds, and what its hand-written nodes take and give."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._core.tensors import is_plain
from ._subject import BackwardError, Evaluation, Subject, grad

Gradients = tuple[Tensor | None, ...]
# A node's place among the hand-written ones, and its name. It is the same in each graph of a call.
Key = tuple[int, str]


def nodes(evaluation: Evaluation) -> list[Any]:
    """Every node of the graph, once."""
    found = list({y.grad_fn: None for y in evaluation.outputs if y.grad_fn is not None})
    seen = set(found)
    for node in found:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def handwritten(evaluation: Evaluation) -> dict[Key, Any]:
    """The nodes that torch did not generate: of Functions, custom ops and C++ extensions."""
    own = [
        node
        for node in nodes(evaluation)
        # Each of torch's own nodes has a Python class of its own.
        if isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"
    ]
    return {(place, node.name()): node for place, node in enumerate(own)}


def saved_tensors(node: Any) -> list[Tensor]:
    """What a Python node has saved. Those in C++ do not say."""
    with contextlib.suppress(AttributeError, RuntimeError):  # Or its backward will say why not.
        return [tensor for tensor in node.saved_tensors if tensor is not None]
    return []


def outside_leaves(evaluation: Evaluation) -> list[Tensor]:
    """The tensors that get a gradient but were not given, as those that a function closes over."""
    given = set(map(id, evaluation.leaves))
    leaves = [n.variable for n in nodes(evaluation) if type(n).__name__ == "AccumulateGrad"]
    return [leaf for leaf in leaves if id(leaf) not in given]


def has_16_bit_values(subject: Subject, weights: Tensor) -> bool:
    """Whether autograd sees a 16-bit tensor between the inputs and the outputs."""
    evaluation = subject.again()
    sizes: set[int] = set()

    def note(gradients: Gradients) -> None:
        sizes.update(g.dtype.itemsize for g in gradients if g is not None)

    with contextlib.ExitStack() as hooks:
        for node in nodes(evaluation):
            hooks.enter_context(node.register_prehook(note))
        leaves = [evaluation.leaves[slot] for slot in subject.slots]
        grad(evaluation.outputs, leaves, evaluation.cotangents(weights), retain_graph=False)
    return 2 in sizes


def bits(tensor: Tensor | None) -> Tensor:
    """A copy in which NaN equals NaN. It is empty for what has no plain storage."""
    if tensor is None or not is_plain(tensor):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return _contiguous(tensor.detach().resolve_conj().resolve_neg()).view(-1).view(torch.uint8)


def _contiguous(tensor: Tensor) -> Tensor:
    return (
        tensor.clone(memory_format=torch.contiguous_format) if is_plain(tensor) else tensor.clone()
    )


@dataclass
class Recording:
    """One backward pass.

    Attributes:
        gradients: Those of the inputs, by slot.
        received: What each hand-written node was given.
        returned: What each gave back.
        overwriters: The names of those that changed what they were given.
        error: What the pass raised. `running` then names the node that was at work.
    """

    gradients: dict[int, Tensor | None] = field(default_factory=dict)
    received: dict[Key, Gradients] = field(default_factory=dict)
    returned: dict[Key, Gradients] = field(default_factory=dict)
    overwriters: list[str] = field(default_factory=list)
    error: BackwardError | None = None
    running: str = "the backward"


def record(
    evaluation: Evaluation,
    weights: Tensor,
    slots: Sequence[int],
    *,
    feed: Mapping[Key, Gradients] | None = None,
    layout: Callable[[Tensor], Tensor] = _contiguous,
    retain_graph: bool = False,
) -> Recording:
    """Run the backward, and give each hand-written node a copy of its gradients in `layout`.

    `feed` replaces those gradients, so that what one node returns has no effect on the next.
    """
    recording = Recording()

    def watch(key: Key, node: Any, hooks: contextlib.ExitStack) -> None:
        given: list[Tensor | None] = []

        def before(arrived: Gradients) -> Gradients:
            recording.running = key[1]
            wanted = feed.get(key, arrived) if feed else arrived
            # A hook may turn a gradient into None, but not None into a gradient.
            values = [
                None if old is None or new is None else new.detach()
                for old, new in zip(arrived, wanted, strict=True)
            ]
            recording.received[key] = tuple(g if g is None else _contiguous(g) for g in values)
            given[:] = [g if g is None or not is_plain(g) else layout(g) for g in values]
            return tuple(given)

        def after(returned: Gradients, _: Gradients) -> None:
            recording.running = "the backward"
            recording.returned[key] = tuple(
                None if g is None or child is None else g.detach().clone()
                for g, (child, _) in zip(returned, node.next_functions, strict=True)
            )
            if _differ(given, recording.received[key]):
                recording.overwriters.append(key[1])
            given.clear()

        hooks.enter_context(node.register_prehook(before))
        hooks.enter_context(node.register_hook(after))

    cotangents = evaluation.cotangents(weights)
    with contextlib.ExitStack() as hooks:
        for key, node in handwritten(evaluation).items():
            watch(key, node, hooks)
        leaves = [evaluation.leaves[slot] for slot in slots]
        try:
            found = grad(evaluation.outputs, leaves, cotangents, retain_graph=retain_graph)
        except BackwardError as error:
            recording.error = error
            return recording
    copies = [None if g is None else g.clone() for g in found]  # A kernel may reuse its memory.
    recording.gradients = dict(zip(slots, copies, strict=True))
    if _differ(cotangents, evaluation.cotangents(weights)):
        recording.overwriters.append("a hook")
    return recording


def _differ(these: Sequence[Tensor | None], those: Sequence[Tensor | None]) -> bool:
    return not all(torch.equal(bits(a), bits(b)) for a, b in zip(these, those, strict=True))
