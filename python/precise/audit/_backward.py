"""The audit's backward pass, and the module that each of its steps belongs to."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._trace import health, is_plain
from ..amp._nested import tensors_in
from . import _autocast, _findings
from ._findings import Finding


class Backward:
    def __init__(self) -> None:
        self.running = ""  # The module whose node is being evaluated.
        self.non_finite: Finding | None = None
        self._owners: dict[Node, str] = {}

    def claim(self, tensors: Iterable[Tensor], module: str) -> None:
        """Give `module` the nodes behind `tensors` that no module has yet."""
        pending = [tensor.grad_fn for tensor in tensors]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._owners and node.next_functions:
                self._owners[node] = module
                pending += (parent for parent, _ in node.next_functions)

    def run(self, roots: list[Tensor], leaves: list[Tensor]) -> list[Tensor | None]:
        """The gradients of `leaves`; None for each that gets none."""
        if not roots or not leaves:
            return [None] * len(leaves)
        self.claim(roots, "")
        seeds = [_seed(root) for root in roots]
        with contextlib.ExitStack() as stack:
            for kind in _autocast.enabled():  # As in a training loop.
                stack.enter_context(torch.autocast(kind, enabled=False))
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
        if not health(tensors_in(gradients)):
            self.non_finite = None  # It was masked out further on.
        return gradients

    def _before(self, node: Node, incoming: Any) -> None:
        self.running = self._owners[node]

    def _after(self, node: Node, outgoing: Any, incoming: Any) -> None:
        if not self.non_finite and health(tensors_in(outgoing)) > health(tensors_in(incoming)):
            self.non_finite = _findings.non_finite_gradient(self._owners[node], node.name())


def roots_of(output: Any) -> list[Tensor]:
    """Where backward starts: the model's loss if it has one, else all its outputs."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    roots = tensors_in(loss) or tensors_in(output)
    if not roots:
        raise TypeError(
            f"audit: backward=True needs a tensor in the output, got {type(output).__name__}"
        )
    return [root for root in roots if root.requires_grad]


def _seed(root: Tensor) -> Tensor:
    """A gradient of about unit norm. All ones would vanish in a softmax or a normalization."""
    if root.numel() <= 1 or not is_plain(root):
        return torch.ones_like(root)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(root.shape, generator=generator, device="cpu")
    return noise.mul_(root.numel() ** -0.5).to(root.device, root.dtype)
