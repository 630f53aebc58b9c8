"""Repeated layers, shown as one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def pattern(name: str) -> str:
    """`layers.3.fc` gives `layers.*.fc`."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def group(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    """Items with equal keys together, in order of first appearance."""
    groups: dict[Hashable, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def label(names: Sequence[str]) -> str:
    """Names of one pattern as one, such as `layers.{0-2,5}.fc (x4)`."""
    if len(set(names)) == 1:
        return names[0] or "(model)"
    columns = zip(*(name.split(".") for name in names), strict=True)
    parts = [c[0] if len(set(c)) == 1 else _ranges(map(int, c)) for c in columns]
    return f"{'.'.join(parts)} (x{len(names)})"


def _ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return "{" + ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans) + "}"


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def lineage(name: str) -> list[str]:
    """`a.b` gives `a.b`, `a` and the model's own name."""
    return [name, *lineage(parent(name))] if name else [name]
