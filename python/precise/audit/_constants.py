"""Held tensors that `model.to(dtype)` must not round."""

from __future__ import annotations

import math

import torch
from torch import nn

from .._trace import Held, Inventory, numeric
from ..pinning import pinned
from . import _findings
from ._findings import Finding

# A lane costs one more replay of every op that its tensor reaches. The rounding errors of a
# parameter this large average out, as autocast itself assumes, so it is only checked for overflow.
_LARGE_PARAMETER = 1 << 16


class Constants:
    """Collects the harm that the replay measures. `suspects` are those still to be measured."""

    def __init__(self, model: nn.Module, inventory: Inventory, cast_to: torch.dtype | None) -> None:
        self.cast_to = cast_to
        self.suspects: set[Held] = set()
        self.harmed: set[str] = set()  # Modules.
        self._findings: list[tuple[float, Finding]] = []
        if cast_to is None:
            return
        safe = pinned(model)
        for held in inventory.all:
            tensor = held.tensor.detach()
            if not held.registered or held.name in safe:
                continue
            if not numeric([tensor]) or tensor.is_complex() or tensor.dtype == cast_to:
                continue
            if isinstance(held.tensor, nn.Parameter) and tensor.numel() > _LARGE_PARAMETER:
                extremes = torch.stack(tensor.aminmax())
                if extremes.isfinite().all() and not extremes.to(cast_to).float().isfinite().all():
                    self.convict(held, math.inf, None)
            elif not torch.equal(tensor.to(cast_to).to(tensor.dtype), tensor):
                self.suspects.add(held)

    def convict(self, held: Held, harm: float, module: str | None, op: str | None = None) -> None:
        """Rounding `held` changes a result of `module`, or the choices of `op` in it, too much."""
        assert self.cast_to is not None
        overflows = bool((held.tensor.to(self.cast_to).float().isinf() > held.tensor.isinf()).any())
        finding = _findings.rounded_constant(held.name, self.cast_to, harm, module, op, overflows)
        self._findings.append((harm, finding))
        self.suspects.discard(held)
        self.harmed |= set() if module is None else {module}

    def findings(self) -> list[Finding]:
        """The worst first."""
        return [finding for _, finding in sorted(self._findings, key=lambda item: -item[0])]
