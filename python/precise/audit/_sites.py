"""Names for the ops and tensors of a run, by which another run of the model finds its own."""

from __future__ import annotations

import collections

from .._trace import Call

INPUTS = "(inputs)"

Site = tuple[str, str | None, int]  # Module, op or None, and how many such came before.


class Sites:
    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, str | None]] = collections.Counter()

    def op(self, module: str, call: Call) -> Site:
        return self._next(module, call.name)

    def handed_on(self, module: str) -> Site:
        """For a floating tensor that `module` returns, or passes to a child."""
        return self._next(module, None)

    def _next(self, module: str, op: str | None) -> Site:
        self._counts[module, op] += 1
        return module, op, self._counts[module, op] - 1
