"""What an audit returns."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._trace import dtype_name
from . import _render
from ._findings import Finding

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Cast(NamedTuple):
    source: torch.dtype
    target: torch.dtype
    automatic: bool  # Made inside an op under autocast, not asked for by the module.


@dataclasses.dataclass
class Row:
    """One module, over all its calls.

    Attributes:
        name: Its qualified name; `""` is the model itself.
        type: The name of its class.
        calls: How often it was called.
        inputs: The dtypes of its tensor arguments.
        held: The dtypes of its own parameters, buffers and tensor attributes.
        outputs: The dtypes of the tensors that it returned.
        casts: How often its own code made each `(source, target, automatic)` cast.
        error: The largest `|y - y64| / |y64|`, in the 2-norm, among the tensors that it returned
            or passed to a child, where `y64` is the float64 replay of its own ops. None if there
            was nothing to measure.
        skipped: Ops that could not be replayed. `error` leaves them out.
    """

    name: str
    type: str
    calls: int = 0
    inputs: tuple[torch.dtype, ...] = ()
    held: tuple[torch.dtype, ...] = ()
    outputs: tuple[torch.dtype, ...] = ()
    casts: collections.Counter[Cast] = dataclasses.field(default_factory=collections.Counter)
    error: float | None = None
    skipped: tuple[str, ...] = ()


@dataclasses.dataclass
class Raised:
    """An exception from the model, and the module, op and operands that it came from."""

    error: Exception
    where: str
    op: str | None
    operands: list[str]
    in_backward: bool


@dataclasses.dataclass(repr=False)
class Report:
    """The result of `precise.audit`. Print it, or let a notebook show it.

    Attributes:
        findings: The problems, causes before effects. Each has `code`, `where`, `message`, `fix`.
        modules: A row for each module that ran, in order of first call.
        autocast: The dtype of each device type that autocast was on for.
        raised: Where the model failed, or None.
    """

    findings: list[Finding]
    modules: list[Row]
    autocast: dict[str, torch.dtype]
    raised: Raised | None

    @property
    def error(self) -> Exception | None:
        """The exception that the model raised, with its traceback, or None."""
        return self.raised.error if self.raised else None

    def to_text(self, *, fold: bool = True) -> str:
        """The findings, then the table. With `fold`, repeated layers share a line."""
        return _render.text(self, fold)

    def to_json(self) -> str:
        """The whole report, unfolded, as strict JSON. An infinite error is the string `"inf"`."""
        raised = None
        if self.raised:
            raised = {**vars(self.raised), "error": _render.exception(self.raised.error)}
        document = {
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "modules": [_row_to_json(row) for row in self.modules],
            "autocast": self.autocast,
            "raised": raised,
        }
        return json.dumps(document, indent=2, default=dtype_name, allow_nan=False)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each module's own error, on `ax` or on new axes. Needs matplotlib."""
        return _render.plot(self, ax)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return _render.html(self)


def _row_to_json(row: Row) -> dict[str, Any]:
    return {
        **vars(row),
        "casts": [{**cast._asdict(), "count": count} for cast, count in row.casts.items()],
        "error": "inf" if row.error == math.inf else row.error,
    }
