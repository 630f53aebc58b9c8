"""What an audit returns."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import TYPE_CHECKING, Any

from .._trace import dtype_name
from . import _render
from ._records import Cast, Raised, Record, Row

# Reports that release 0.1 pickled look for Cast, Raised and Row here.
__all__ = ["Cast", "Raised", "Report", "Row"]

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Report(Record):
    """The result of `precise.audit`. Print it, or let a notebook show it.

    Attributes:
        findings: The problems, causes before effects. Each has `code`, `where`, `message`, `fix`
            and `apply(model)`.
        modules: A row for each module that ran, in order of first call.
        autocast: The dtype of each device type that autocast was on for.
        raised: Where the model failed, or None.
        output_error: The relative error of the output against a run in float32 arithmetic; with
            `cast_to`, that of the cast model. None if either run failed.
        sources: The largest sources of `output_error`, each a `(where, error)`, the largest first.
        lost_updates: With an optimizer, the share of each parameter's next update that is lost.
        raised_after_cast: With `cast_to`, where the cast model failed, or None.
    """

    @property
    def error(self) -> Exception | None:
        """The exception that the model raised, with its traceback, or None."""
        return self.raised.error if self.raised else None

    def to_text(self, *, fold: bool = True) -> str:
        """The findings, then the table. With `fold`, repeated layers share a line."""
        return _render.text(self, fold)

    def to_json(self) -> str:
        """The whole report, unfolded, as strict JSON. An infinite error is the string `"inf"`."""
        document = {
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "modules": [_row_to_json(row) for row in self.modules],
            "autocast": self.autocast,
            "raised": _raised_to_json(self.raised),
            "raised_after_cast": _raised_to_json(self.raised_after_cast),
            "output_error": _number(self.output_error),
            "sources": [{"where": s.where, "error": _number(s.error)} for s in self.sources],
            "lost_updates": self.lost_updates,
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
        "error": _number(row.error),
    }


def _raised_to_json(raised: Raised | None) -> dict[str, Any] | None:
    return {**vars(raised), "error": _render.exception(raised.error)} if raised else None


def _number(error: float | None) -> float | str | None:
    return "inf" if error == math.inf else error
