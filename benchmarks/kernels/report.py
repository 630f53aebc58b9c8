"""Writes the measurements as JSON, a Markdown table and a plot."""

import itertools
import json
import math
import platform
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from precise import _native


@dataclass(frozen=True)
class Timing:
    seconds: float
    spread: float  # the interquartile range over the median
    saved_bytes: int | None


@dataclass(frozen=True)
class Row:
    op: str
    case: str
    which: str
    is_headline: bool
    elements: int
    moved_bytes: float | None  # the least that this pass must move
    copy_bytes_per_second: float | None
    timings: dict[str, Timing]
    targets: dict[str, float]  # for some rivals, the most that our time should be over theirs

    @property
    def seconds(self) -> float:
        return self.timings["precise"].seconds

    def speedup(self, rival: str) -> float:
        return self.timings[rival].seconds / self.seconds


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    assert _native.module is not None, _native.failure
    return (
        f"{platform.machine()} with {_native.module.instruction_set}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def markdown_table(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def _rivals(rows: Sequence[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.timings if name != "precise")
    return sorted(names, key=lambda name: name == "copy")


def _grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _ratio(value: float) -> str:
    return f"{value:.{2 if value < 2 else 1 if value < 10 else 0}f}"


def _microseconds(row: Row) -> str:
    return f"{row.seconds * 1e6:,.{0 if row.seconds > 1e-5 else 1}f}"


def _table(rows: Sequence[Row]) -> str:
    """One line for each case, with its passes side by side."""

    def speedup(row: Row, name: str) -> str:
        return _ratio(row.speedup(name)) if name in row.timings else ""

    def rate(row: Row) -> str:
        return f"{row.moved_bytes / row.seconds / 1e9:.1f}" if row.moved_bytes else ""

    def of_copy(row: Row) -> str:
        copy = row.copy_bytes_per_second
        return f"{row.moved_bytes / row.seconds / copy:.0%}" if row.moved_bytes and copy else ""

    rivals = _rivals(rows)
    columns: dict[str, Callable[[Row], str]] = {
        "µs": _microseconds,
        **{name: partial(speedup, name=name) for name in rivals},
        "GB/s": rate,
        "of a copy's rate": of_copy,
        "spread": lambda row: f"{row.timings['precise'].spread:.0%}",
    }
    columns = {title: cell for title, cell in columns.items() if any(map(cell, rows))}
    body = [
        [
            case + " †" * passes[0].is_headline,
            *(" / ".join(filter(None, map(cell, passes))) for cell in columns.values()),
        ]
        for case, passes in _grouped(rows, lambda row: row.case).items()
    ]
    headlines = _grouped((row for row in rows if row.is_headline), lambda row: row.which).values()

    def means(name: str) -> str:
        return " / ".join(
            _ratio(statistics.geometric_mean(row.speedup(name) for row in group))
            for group in headlines
            if all(name in row.timings for row in group)
        )

    if headlines:
        body.append(["Geometric mean of †", *map(means, columns)])
    passes = " / ".join(dict.fromkeys(row.which for row in rows)).capitalize()
    return f"{passes}.\n\n{markdown_table(['Case', *columns], body)}{_saved(rows)}"


def _saved(rows: Sequence[Row]) -> str:
    for row in reversed(rows):
        sizes = {name: timing.saved_bytes for name, timing in row.timings.items()}
        saved = [f"{name} {n / row.elements:.1f}" for name, n in sizes.items() if n is not None]
        if saved:
            return f"\nBytes saved for backward per element, for {row.case}: {', '.join(saved)}.\n"
    return ""


def _targets(rows: Sequence[Row]) -> str:
    body = [
        [row.op, row.case, row.which, rival, f"{1 / row.speedup(rival):.2f}", f"{target:.2f}"]
        for row in rows
        for rival, target in row.targets.items()
    ]
    header = ["Op", "Case", "Pass", "Rival", "Our time over the rival's", "Target"]
    return f"\n## Targets\n\n{markdown_table(header, body)}" if body else ""


def write_tables(rows: Sequence[Row], setting: str, folder: Path) -> str:
    text = f"{setting}. Under a rival's name is its time over ours.\n"
    for op, group in _grouped(rows, lambda row: row.op).items():
        text += f"\n## {op}\n\n{_table(group)}"
    text += _targets(rows)
    (folder / "kernels.md").write_text(text, encoding="utf-8")
    document = {"machine": setting, "rows": [asdict(row) for row in rows]}
    (folder / "kernels.json").write_text(json.dumps(document, indent=1))
    return text


def write_plot(rows: Sequence[Row], setting: str, folder: Path) -> None:
    from matplotlib.figure import Figure

    groups = _grouped(rows, lambda row: f"{row.op}, {row.which}")
    heights = [len(group) + 3 for group in groups.values()]
    figure = Figure(figsize=(9, 1 + 0.22 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, group) in zip(panels, groups.items(), strict=True):
        rivals = _rivals(group)
        for name, marker in zip(rivals, itertools.cycle("osD^v")):
            speedups = [row.speedup(name) if name in row.timings else math.nan for row in group]
            panel.plot(speedups, [row.case for row in group], marker, label=name)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=title, xscale="log", ylim=(len(group) - 0.5, -0.5))
        panel.grid(alpha=0.3)
        if rivals:
            panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    panels[-1].set_xlabel("the rival's time over ours: right of the line, precise is faster")
    figure.suptitle(setting)
    figure.savefig(folder / "kernels.png", dpi=90)
