"""Fixes that are calls of `precise`: printed as code, and carried out as printed."""

from __future__ import annotations

import dataclasses
import fnmatch
import glob
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..pinning import pin, widen
from ._folding import group, pattern


@dataclasses.dataclass(frozen=True)
class Step:
    """`function(model, *selectors, **options)`."""

    function: Callable[..., Any]
    selectors: tuple[str, ...]
    options: tuple[tuple[str, torch.dtype], ...] = ()

    def apply(self, model: nn.Module) -> None:
        self.function(model, *self.selectors, **dict(self.options))

    def __str__(self) -> str:
        selectors = [json.dumps(s, ensure_ascii=False) for s in self.selectors if s]
        options = [f"{name}={dtype}" for name, dtype in self.options]
        return f"precise.{self.function.__name__}({', '.join(['model', *selectors, *options])})"


class Code(str):
    """The text of a fix that is made of `steps`.

    Attributes:
        reload: A tensor whose values are lost, and that the steps cannot bring back.
    """

    steps: tuple[Step, ...]
    reload: str | None

    @classmethod
    def of(cls, steps: Iterable[Step], reload: str | None = None) -> Code:
        steps = tuple(steps)
        comment = f"  # Before the cast, or else load {reload!r} again." if reload else ""
        code = cls("; ".join(map(str, steps)) + comment)
        code.steps, code.reload = steps, reload
        return code


def pinning(names: Sequence[str], among: Sequence[str], dtype: torch.dtype | None) -> Step:
    return Step(pin, _selectors(names, among), (("dtype", dtype),) if dtype else ())


def widening(names: Sequence[str], among: Sequence[str], **options: torch.dtype) -> Step:
    return Step(widen, _selectors(names, among), tuple(options.items()))


def _selectors(names: Sequence[str], among: Sequence[str]) -> tuple[str, ...]:
    """Patterns that match `names` and nothing else `among` the model's, with few for many."""
    selectors: list[str] = []
    for similar in group(dict.fromkeys(names), pattern):
        escaped = [glob.escape(name) for name in similar]
        wildcard = pattern(escaped[0])
        is_exact = len(similar) > 1 and set(fnmatch.filter(among, wildcard)) == set(similar)
        selectors += [wildcard] if is_exact else escaped
    return tuple(selectors)
