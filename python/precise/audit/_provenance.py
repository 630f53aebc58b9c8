"""Which op, within one module call, widened a value or made it non-finite."""

from __future__ import annotations

import dataclasses
import math
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from .._trace import Call, Health, Inventory, health, numeric


@dataclasses.dataclass(frozen=True)
class Promotion:
    op: str
    culprits: tuple[str, ...]  # Held tensors.
    narrow: torch.dtype
    wide: torch.dtype


@dataclasses.dataclass(frozen=True)
class Breakage:
    op: str
    operands: tuple[str, ...]
    dtype: torch.dtype
    culprit: str | None  # A held tensor that was non-finite already.


@dataclasses.dataclass(frozen=True)
class History:
    made_of: tuple[str, ...] = ()  # Held tensors, if it depends on no floating activation.
    promotion: Promotion | None = None
    breakage: Breakage | None = None


class Provenance:
    """Histories follow values from op to op. They matter only if the value leaves the module."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._histories: WeakKeyDictionary[UntypedStorage, History] = WeakKeyDictionary()

    def history(self, tensor: Tensor) -> History:
        if known := self._histories.get(tensor.untyped_storage()):
            return known
        held = self._inventory.find(tensor)
        return History(made_of=(held.name,) if held else ())

    def excuse(self, call: Call) -> Health:
        """How unhealthy the results may be without it being this call's doing."""
        masks = any(isinstance(v, float) and v == -math.inf for v in call.arguments.values())
        worst = Health.MASKED if masks else Health.FINITE
        for operand in call.operands:
            held = self._inventory.find(operand)
            if held is None:
                worst = max(worst, health([operand]))
            elif not isinstance(held.tensor, nn.Parameter):
                worst = max(worst, min(health([operand]), Health.MASKED))
        return worst

    def follow(self, call: Call, results: list[Tensor], excuse: Health | None) -> None:
        """Note what `call` did. `excuse` is needed if it has overwritten an operand."""
        results = numeric(results)
        if not results:
            return
        operands = numeric(call.operands)
        histories = [self.history(operand) for operand in operands]
        made_of: tuple[str, ...] = ()
        if all(history.made_of for history in histories):
            made_of = tuple(dict.fromkeys(name for h in histories for name in h.made_of))

        promotion = None
        if results[0].element_size() > 2:  # A cast back down ends a promotion.
            promotion = next((h.promotion for h in histories if h.promotion), None)
            promotion = promotion or _promotion(call, operands, histories, results[0])

        breakage = None
        if found := health(results):
            if found > (self.excuse(call) if excuse is None else excuse):
                breakage = self._breakage(call, results[0])
            # The first overflow explains the NaN that follows from it.
            breakage = next((h.breakage for h in histories if h.breakage), breakage)

        for result in results:
            self._histories[result.untyped_storage()] = History(made_of, promotion, breakage)

    def _breakage(self, call: Call, result: Tensor) -> Breakage:
        held = [h for t in call.operands if (h := self._inventory.find(t)) and health([t])]
        operands = tuple(map(self._inventory.describe, call.operands))
        return Breakage(str(call), operands, result.dtype, held[0].name if held else None)


def _promotion(
    call: Call, operands: list[Tensor], histories: list[History], result: Tensor
) -> Promotion | None:
    """Whether type promotion, and no cast, let held tensors widen a 16-bit activation.

    Autocast and `.float()` both cast first, so the op then sees no narrow operand.
    """
    if call.written or any(isinstance(v, torch.dtype) for v in call.arguments.values()):
        return None
    pairs = list(zip(operands, histories, strict=True))
    narrow = [t.dtype for t, h in pairs if t.element_size() <= 2 and not h.made_of]
    wide = [h.made_of for t, h in pairs if t.dtype == result.dtype]
    if not narrow or not wide or not all(wide):
        return None
    culprits = tuple(dict.fromkeys(name for names in wide for name in names))
    return Promotion(str(call), culprits, narrow[0], result.dtype)
