"""From what the tracer measures to findings."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._trace import Health, Held, Measurement, Rounding, health
from . import _findings, _limits
from ._constants import Constants
from ._findings import Finding
from ._folding import parent
from ._provenance import History


class Judge:
    """Judges the values of one run. After the first inf or NaN, what follows is not blamed.

    Attributes:
        constants: Takes the held tensors that a cast must not round.
        inputs_are_broken: Whether the model was given inf or NaN.
        has_broken: Whether a module has made inf or NaN.
        infinite: For a module, a tensor of its own that a cast has made infinite.
        hopeless: The modules whose inf or NaN no change of dtypes can cure.
        drifts_in_float32: The modules that drift although they use nothing narrower.
    """

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.inputs_are_broken = False
        self.has_broken = False
        self.infinite: dict[str, str] = {}
        self.hopeless: set[str] = set()
        self.drifts_in_float32: set[str] = set()
        self._findings: list[Finding] = []
        self._drift: dict[str, tuple[float, Finding]] = {}

    def findings(self) -> list[Finding]:
        worst_first = sorted(self._drift.values(), key=lambda item: -item[0])
        return [*self._findings, *(f for _, f in worst_first), *self.constants.findings()]

    def held(self, held: Held) -> None:
        """An infinite weight or statistic can give results that are finite, and all wrong."""
        tensor, where = held.tensor.detach(), parent(held.name)
        if tensor.dtype == torch.float16 and health([tensor]) and tensor.isposinf().any():
            self._findings.append(_findings.non_finite_tensor(where, held.name, overflowed=True))
            self.hopeless.add(where)
            self.infinite.setdefault(where, held.name)

    def history(self, where: str, tensor: Tensor, history: History, returning: bool) -> None:
        """Judge how a tensor came about that a module returns, or passes to a child."""
        if history.promotion and tensor.element_size() > 2:
            self._findings.append(_findings.promotion(where, history.promotion))
        if self.has_broken or not (history.breakage or returning):
            return
        found = health([tensor])
        if history.breakage:  # -inf on its way to a child is taken for a mask.
            self.has_broken = found >= (Health.MASKED if returning else Health.BROKEN)
        else:  # From a kernel that the dispatcher does not see.
            self.has_broken = found == Health.BROKEN and not self.inputs_are_broken
        if self.has_broken:
            self._findings.append(_findings.non_finite(where, history.breakage))
            if history.breakage and history.breakage.culprit:
                self.hopeless.add(where)

    def values(self, where: str, seen: Measurement, tensor: Tensor) -> None:
        own_limit = functools.partial(_limits.drift, tensor)
        self._errors(where, seen, None, own_limit, functools.partial(_limits.harm, tensor))

    def choices(self, where: str, seen: Measurement, count: int, op: str) -> None:
        own_limit = functools.partial(_limits.wrong_choices, count)
        self._errors(where, seen, op, own_limit, functools.partial(_limits.changed_choices, count))

    def update(self, held: Held, lost_share: float) -> None:
        if lost_share > _limits.LOST_SHARE:
            self._findings.append(_findings.lost_update(held.name, held.tensor.dtype, lost_share))

    def _errors(
        self,
        where: str,
        seen: Measurement,
        op: str | None,
        own_limit: Callable[[torch.dtype], float],
        held_limit: Callable[[torch.dtype], float],
    ) -> None:
        drifts = seen.has_lost_integers or seen.error > own_limit(seen.coarsest)
        if drifts and not self.has_broken and seen.error > self._drift.get(where, (0.0,))[0]:
            self._drift[where] = seen.error, _findings.drift(where, seen, op)
            if seen.coarsest == torch.float32:
                self.drifts_in_float32.add(where)
        cast_to = self.constants.cast_to
        for lane, harm in seen.harm.items():
            if isinstance(lane, Rounding):
                is_explained = self.has_broken or lane.module in self._drift
                if harm > own_limit(lane.dtype) and not is_explained:
                    self._findings.append(_findings.harmful_cast(lane, harm, where, op))
            elif cast_to and lane in self.constants.suspects and harm > held_limit(cast_to):
                self.constants.convict(lane, harm, where, op)
