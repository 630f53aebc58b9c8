"""The audit's backward pass: the module that each step belongs to, and the error that it adds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._core import autocast
from .._core.nested import tensors_in
from .._core.tensors import is_plain
from .._trace import (
    Call,
    Measurement,
    Replay,
    field,
    health,
    numeric,
    peak,
    roundoff,
    unobserved,
)
from . import _findings, _limits
from ._findings import Finding


class Backward:
    """Replays backward as Note [Lockstep replay] says. What forward has saved counts as exact."""

    def __init__(self) -> None:
        self.running = ""  # The module whose node is being evaluated.
        self.non_finite: Finding | None = None
        self._owners: dict[Node, str] = {}
        self._leaves: dict[int, Tensor] = {}
        self._replay = Replay(lambda tensor: None, set(), None)
        self._starts_at_a_loss = False
        self._largest: dict[str, float] = {}  # The largest norm among a module's gradients.
        self._drifting: list[tuple[str, Measurement]] = []
        self._subnormal: set[str] = set()  # Modules with a float16 gradient that is all subnormal.

    def claim(self, tensors: Iterable[Tensor], module: str) -> None:
        """Give `module` the nodes behind `tensors` that no module has yet."""
        pending = [tensor.grad_fn for tensor in tensors]
        while pending:
            node = pending.pop()
            if (leaf := getattr(node, "variable", None)) is not None:
                self._leaves[id(leaf)] = leaf
            elif node is not None and node not in self._owners and node.next_functions:
                self._owners[node] = module
                pending += (parent for parent, _ in node.next_functions)

    def run(self, roots: list[Tensor], wanted: list[Tensor]) -> list[Tensor | None]:
        """The gradients of `wanted`; None for each that gets none. Inputs' are examined too."""
        self.claim(roots, "")
        leaves = [*({id(leaf): leaf for leaf in wanted} | self._leaves).values()]
        if not roots or not leaves:
            return [None] * len(wanted)
        self._starts_at_a_loss = is_loss(roots)
        with unobserved():
            seeds = [_seed(root) for root in roots]
        with contextlib.ExitStack() as stack:
            stack.enter_context(autocast.off(roots))  # As in a training loop.
            for node in self._owners:
                stack.enter_context(node.register_prehook(functools.partial(self._before, node)))
                stack.enter_context(node.register_hook(functools.partial(self._after, node)))
            if any("CheckpointFunction" in node.name() for node in self._owners):
                # Reentrant checkpoints refuse autograd.grad, which is otherwise the better way:
                # it fires no hook that waits for a gradient, such as an optimizer's.
                torch.autograd.backward(roots, seeds)
                gradients = [leaf.grad for leaf in leaves]
            else:
                gradients = list(torch.autograd.grad(roots, leaves, seeds, allow_unused=True))
        with unobserved():
            if not health(tensors_in(gradients)):
                self.non_finite = None  # It was masked out further on.
        return gradients[: len(wanted)]

    def follow(self, call: Call, returned: Any) -> None:
        """See `Replay.follow`."""
        if call.written:
            self._replay.settle()
        if torch.is_grad_enabled():  # A checkpoint is running its forward again.
            self._replay.forget(call.results(returned))
            return
        self._replay.follow(call, returned)
        for result in numeric(tensors_in(returned)):
            if result.dtype == torch.float16 and self.running not in self._subnormal:
                is_small = peak(result) < _SMALLEST_NORMAL
                if is_small and 0 < peak(self._replay.exact(result)) < _SMALLEST_NORMAL:
                    self._subnormal.add(self.running)

    def drift(self) -> list[Finding]:
        findings, has_underflowed = [], False
        for where, seen in self._drifting:
            # Such a gradient is zero but for rounding, like that of a bias before a normalization.
            if seen.size < 4 * roundoff(seen.coarsest) * self._largest[where]:
                continue
            if where not in self._subnormal:
                findings.append(_findings.gradient_drift(where, seen))
            # Without a loss, the size of the gradients is the audit's own choice.
            elif self._starts_at_a_loss and not has_underflowed:
                findings.append(_findings.gradient_underflow(where, seen.error))
                has_underflowed = True
        return findings

    def _before(self, node: Node, incoming: Any) -> None:
        self.running = self._owners[node]

    def _after(self, node: Node, outgoing: Any, incoming: Any) -> None:
        where = self._owners[node]
        with unobserved():
            if not self.non_finite and health(tensors_in(outgoing)) > health(tensors_in(incoming)):
                self.non_finite = _findings.non_finite_gradient(where, node.name())
            leaving = numeric(
                gradient
                for gradient, (receiver, _) in zip(outgoing, node.next_functions, strict=False)
                if gradient is not None and receiver and self._owners.get(receiver) != where
            )
            for gradient in leaving:
                seen = self._replay.measure(gradient)
                self._largest[where] = max(self._largest.get(where, 0.0), seen.size)
                if seen.error > _limits.backward_drift(gradient, seen.coarsest):
                    self._drifting.append((where, seen))
            self._replay.forget(leaving)


_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal


def roots_of(output: Any) -> list[Tensor]:
    """Where backward starts: the model's loss if it has one, else all its outputs."""
    roots = tensors_in(field(output, "loss")) or tensors_in(output)
    if not roots:
        raise TypeError(
            f"audit: backward=True needs a tensor in the output, got {type(output).__name__}"
        )
    return [root for root in roots if root.requires_grad]


def is_loss(roots: list[Tensor]) -> bool:
    return any(root.numel() == 1 for root in roots)


def _seed(root: Tensor) -> Tensor:
    """A gradient of about unit norm. All ones would vanish in a softmax or a normalization."""
    if root.numel() <= 1 or not is_plain(root):
        return torch.ones_like(root)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(root.shape, generator=generator, device="cpu")
    return noise.mul_(root.numel() ** -0.5).to(root.device, root.dtype)
