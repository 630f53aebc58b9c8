"""The same random numbers in runs of different dtypes, which one seed does not give."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._core.nested import tensors_in
from .._core.tensors import is_plain
from ._dispatch import Call
from ._wide import dropout_scale, has_fused_dropout, is_random


class Draws:
    """What the random ops of one run gave.

    Attributes:
        is_complete: False if a fused kernel drew numbers that cannot be had again.
    """

    def __init__(self) -> None:
        self.is_complete = True
        self._drawn: dict[tuple[str, tuple[int, ...]], list[Tensor]] = {}

    def record(self, call: Call, returned: Any) -> None:
        if has_fused_dropout(call):
            self.is_complete = False
        elif (drawn := _drawn(call, returned)) is not None:
            self._drawn.setdefault((call.name, drawn.shape), []).append(drawn.detach().clone())

    def player(self) -> Callable[[Call, Any], None]:
        """For one more run: a function that overwrites each random result with the recorded one."""
        queues = {key: collections.deque(drawn) for key, drawn in self._drawn.items()}

        def play(call: Call, returned: Any) -> None:
            drawn = _drawn(call, returned)
            if drawn is not None and (queue := queues.get((call.name, drawn.shape))):
                drawn.copy_(queue.popleft())
                if call.name == "native_dropout":
                    returned[0].copy_(call.args[0] * drawn * dropout_scale(call.arguments))

        return play


def _drawn(call: Call, returned: Any) -> Tensor | None:
    is_draw = call.name == "native_dropout" or (is_random(call) and not has_fused_dropout(call))
    results = tensors_in(returned) if is_draw and call.namespace == "aten" else []
    return results[-1] if results and is_plain(results[-1]) else None
