"""Held tensors that `model.to(dtype)` must not round, and the calls that pin them."""

from __future__ import annotations

import fnmatch
import glob
import json
import math

import torch
from torch import Tensor, nn

from .._trace import Held, Inventory, numeric
from ..pinning import pinned
from . import _findings, _limits
from ._findings import Finding
from ._folding import pattern

# A lane costs one more replay of every op that its tensor reaches. The rounding errors of a
# parameter this large average out, as autocast itself assumes, so it is only checked for overflow.
_LARGE_PARAMETER = 1 << 16


class Constants:
    """Collects the harm that the replay measures. `suspects` are those still to be measured."""

    def __init__(self, model: nn.Module, inventory: Inventory, cast_to: torch.dtype | None) -> None:
        self.cast_to = cast_to
        self.suspects: set[Held] = set()
        self._inventory = inventory
        self._harmful: dict[Held, tuple[float, str | None]] = {}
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
                    self._harmful[held] = (math.inf, None)
            elif not torch.equal(tensor.to(cast_to).to(tensor.dtype), tensor):
                self.suspects.add(held)

    def judge(self, tensor: Tensor, harms: dict[Held, float], module: str) -> None:
        """Take the change that rounding each held tensor made to `tensor`, a result of `module`."""
        for held, harm in harms.items():
            if self.cast_to and harm > _limits.harm(tensor, self.cast_to):
                self._harmful[held] = (harm, module)
                self.suspects.discard(held)

    def findings(self) -> list[Finding]:
        """The worst first. Repeated layers share one fix."""
        if self.cast_to is None:
            return []
        groups: dict[str, list[Held]] = {}
        for held in self._harmful:
            groups.setdefault(pattern(held.name), []).append(held)
        fixes = {key: self._fix(group) for key, group in groups.items()}
        ranked = sorted(self._harmful.items(), key=lambda item: -item[1][0])
        return [
            _findings.rounded_constant(h.name, self.cast_to, harm, module, fixes[pattern(h.name)])
            for h, (harm, module) in ranked
        ]

    def _fix(self, group: list[Held]) -> str:
        names = [h.name for held in group for h in self._inventory.all if _is_copy(h, held)]
        names = list(dict.fromkeys([*(held.name for held in group), *names]))
        selectors = [glob.escape(name) for name in names]
        wildcard = pattern(selectors[0])
        matched = fnmatch.filter((held.name for held in self._inventory.all), wildcard)
        if len(names) > 1 and set(matched) == set(names):
            selectors = [wildcard]
        arguments = ["model", *(json.dumps(s, ensure_ascii=False) for s in selectors)]
        if group[0].tensor.element_size() <= 2:  # pin refuses 16 bits unless it is told.
            arguments.append(f"dtype={group[0].tensor.dtype}")
        return f"precise.pin({', '.join(arguments)})"


def _is_copy(other: Held, held: Held) -> bool:
    """Whether `other` is a sibling with the same values, like Llama's `original_inv_freq`."""
    a, b = other.tensor, held.tensor
    return (
        other.registered
        and other.name.rpartition(".")[0] == held.name.rpartition(".")[0]
        and (a.dtype, a.device, a.layout) == (b.dtype, b.device, b.layout)
        and torch.equal(a, b)
    )
