"""A report as text, as HTML and as a plot."""

from __future__ import annotations

import itertools
import math
import statistics
import textwrap
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

import torch

from .._core import plot as plots
from .._trace import dtype_name, roundoff
from . import _folding
from ._records import Record, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH = 96
_SHOWN = 5  # Sources, and folded findings that share a fix.
_ABOUT_TENSORS = {"lost-update", "no-gradient", "pin-lost", "rounded-constant", "stale-weight"}
_HEADER = ("module", "type", "in", "held", "out", "error", "casts", "notes")
_ABBREVIATIONS = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i"}


def exception(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def text(report: Record, fold: bool) -> str:
    def wrap(paragraph: str) -> str:
        indent = "  "
        return textwrap.fill(
            paragraph,
            _WIDTH,
            initial_indent=indent,
            subsequent_indent=indent,
            break_on_hyphens=False,
            break_long_words=False,
        )

    blocks = ["\n".join([_summary(report), *map(wrap, _output(report))])]
    for entries, fix in _findings(report, fold):
        lines = [line for title, message in entries for line in (title, wrap(message)) if line]
        # Code stays on one line, to be pasted.
        lines.append(f"  Fix: {fix}" if fix.startswith("precise.") else wrap(f"Fix: {fix}"))
        blocks.append("\n".join(lines))
    if failure := _failure(report):
        blocks.append("\n".join([failure[0], *map(wrap, failure[1:])]))
    table = _table(report, fold)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    blocks.append("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))
    return "\n\n".join(blocks)


def html(report: Record) -> str:
    def cells(tag: str, row: Iterable[str]) -> str:
        return "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)

    parts = [f"<p><b>{escape(_summary(report))}</b></p>"]
    parts += [f"<p>{escape(line)}</p>" for line in _output(report)]
    for entries, fix in _findings(report, fold=True):
        lines = [f"<b>{escape(title)}</b><br>{escape(message)}" for title, message in entries]
        fix = f"<code>{escape(fix)}</code>" if fix.startswith("precise.") else escape(fix)
        parts.append(f"<p>{'<br>'.join(lines)}<br>Fix: {fix}</p>")
    if failure := _failure(report):
        parts.append(f"<p>{'<br>'.join(map(escape, failure))}</p>")
    header, *rows = _table(report, fold=True)
    body = "".join(f"<tr>{cells('td', row)}</tr>" for row in rows)
    parts.append(
        f"<table><thead><tr>{cells('th', header)}</tr></thead><tbody>{body}</tbody></table>"
    )
    # Jupyter would read the text between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def plot(report: Record, ax: Axes | None) -> Axes:
    if ax is None:
        ax = plots.subplots("Report.plot")[1][0, 0]

    codes = _codes(report)
    rows = [row for row in report.modules if row.error and math.isfinite(row.error)]
    errors = [row.error or 0.0 for row in rows]
    flagged = [i for i, row in enumerate(rows) if row.name in codes]
    ax.plot(range(len(rows)), errors, "o", color=plots.FINE, markersize=4, label="own error")
    if flagged:
        ax.plot(
            flagged, [errors[i] for i in flagged], "o", color=plots.FAULTY, label="has a finding"
        )
    dtypes = {d for row in rows for d in (*row.inputs, *row.outputs) if d.is_floating_point}
    dashes = itertools.cycle(["--", ":", "-."])
    for dtype in sorted(dtypes - {torch.float64}, key=roundoff):
        label = f"{dtype_name(dtype)} rounding"
        ax.axhline(
            roundoff(dtype), color=plots.GUIDE, linestyle=next(dashes), linewidth=1, label=label
        )
    ticks = range(0, len(rows), math.ceil(len(rows) / 40) or 1)
    names = [plots.literal(_folding.label([rows[i].name])) for i in ticks]
    ax.set_xticks(ticks, names, rotation=90, fontsize="x-small")
    ax.set(yscale="log" if rows else "linear", ylabel="relative error against float64")
    ax.legend(fontsize="small")
    return ax


def _summary(report: Record) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}{'' if count == 1 else 's'}"

    states = [f"{dtype_name(dtype)} on {kind}" for kind, dtype in report.autocast.items()]
    return (
        f"Audit of {report.modules[0].type}: {counted(len(report.findings), 'finding')} in "
        f"{counted(len(report.modules), 'module')}. Autocast: {', '.join(states) or 'off'}."
        + (" The model raised an exception." if report.raised else "")
        + (" The cast model raised an exception." if report.raised_after_cast else "")
    )


def _output(report: Record) -> list[str]:
    lines = [f"Output error: {report.output_error:.1e}."] if report.output_error else []
    if report.sources:
        lines[0] += " Its largest sources:"
        lines += [f"  {s.error:.1e}  {s.where or '(model)'}" for s in report.sources[:_SHOWN]]
    if shares := list((report.lost_updates or {}).values()):
        lines.append(
            f"Share of a parameter's update that is lost: {statistics.median(shares):.0%} at the "
            f"median, {max(shares):.0%} at most."
        )
    return lines


def _findings(report: Record, fold: bool) -> list[tuple[list[tuple[str, str]], str]]:
    """Titles and messages, with the fix that they share. Of repeated layers, the first speaks."""
    blocks = []
    for sharing in _folding.group(report.findings, lambda f: (f.code, f.fix) if fold else f):
        groups = _folding.group(sharing, lambda f: _folding.pattern(f.where))
        entries = [
            (
                f"[{first.code}] {_folding.label([f.where for f in (first, *others)])}",
                f"{first.where}, for one: {first.message}" if others else first.message,
            )
            for first, *others in groups[:_SHOWN]
        ]
        if more := sum(map(len, groups[_SHOWN:])):
            entries.append((f"[{sharing[0].code}] and {more} more", ""))
        blocks.append((entries, sharing[0].fix))
    return blocks


def _failure(report: Record) -> list[str]:
    if (raised := report.raised or report.raised_after_cast) is None:
        return []
    place = f"{'the backward of ' if raised.in_backward else ''}{_folding.label([raised.where])}"
    lines = [
        f"Raised in {place}{f', by {raised.op}' if raised.op else ''}"
        + ("" if report.raised else ", after the cast"),
        exception(raised.error),
    ]
    explained = any(f.code.endswith(("-mismatch", "unfit-constant")) for f in report.findings)
    if raised.operands and not explained:
        lines.append(f"Operands: {'; '.join(raised.operands)}")
    return lines


def _codes(report: Record) -> dict[str, dict[str, None]]:
    """For each module, the codes of the findings about it or its tensors."""
    codes: dict[str, dict[str, None]] = {}
    for finding in report.findings:
        where = _folding.parent(finding.where) if finding.code in _ABOUT_TENSORS else finding.where
        codes.setdefault(where, {})[finding.code] = None
    return codes


def _table(report: Record, fold: bool) -> list[tuple[str, ...]]:
    """The header and the rows. A folded row has the largest error among its members."""
    codes = _codes(report)

    def cells(row: Row) -> tuple[str, ...]:
        casts = [
            f"{_short(c.source)}>{_short(c.target)}{'' if c.automatic else '!'}"
            + (f" x{count}" if count > 1 else "")
            for c, count in row.casts.items()
        ]
        notes = list(codes.get(row.name, ()))
        notes += ["raised"] if report.raised and report.raised.where == row.name else []
        notes += [f"{row.calls} calls"] if row.calls > 1 else []
        notes += [f"{op} not replayed" for op in row.skipped]
        dtypes = (",".join(map(_short, d)) or "-" for d in (row.inputs, row.held, row.outputs))
        return (row.type, *dtypes, ", ".join(casts), ", ".join(notes))

    table: list[tuple[str, ...]] = [_HEADER]
    for rows in _folding.group(
        report.modules, lambda row: (_folding.pattern(row.name) if fold else row.name, cells(row))
    ):
        worst = max((row.error for row in rows if row.error is not None), default=None)
        error = "-" if worst is None else f"{worst:.1e}" if worst else "0"
        *left, casts, notes = cells(rows[0])
        table.append((_folding.label([row.name for row in rows]), *left, error, casts, notes))
    return table


def _short(dtype: torch.dtype) -> str:
    name = dtype_name(dtype)
    for long, short in _ABBREVIATIONS.items():
        name = name.replace(long, short)
    return name
