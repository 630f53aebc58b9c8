"""Writes the measurements as JSON, a Markdown table and a plot."""

import json
import platform
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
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
    is_target: bool
    elements: int
    moved_bytes: float | None  # the least that this pass must move
    copy_bytes_per_second: float | None
    timings: dict[str, Timing]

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
    return [name for name in rows[0].timings if name not in ("precise", "copy")]


def _groups(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(f"{row.op}, {row.which}", []).append(row)
    return groups


def _table(rows: Sequence[Row]) -> str:
    rivals = _rivals(rows)

    def line(row: Row) -> list[str]:
        rate = row.moved_bytes and row.moved_bytes / row.seconds
        copy = row.copy_bytes_per_second
        return [
            row.case + " *" * row.is_target,
            f"{row.seconds * 1e6:.{0 if row.seconds > 1e-4 else 1}f}",
            f"{row.timings['precise'].spread:.0%}",
            f"{rate / 1e9:.1f}" if rate else "",
            f"{rate / copy:.0%}" if rate and copy else "",
            *(f"{row.speedup(name):.2f}" for name in rivals),
        ]

    body = [line(row) for row in rows]
    if targets := [row for row in rows if row.is_target]:
        means = [statistics.geometric_mean(row.speedup(name) for row in targets) for name in rivals]
        body.append(["geometric mean of *", "", "", "", "", *(f"{mean:.2f}" for mean in means)])
    text = markdown_table(["case", "µs", "spread", "GB/s", "of copy", *rivals], body)
    last = max(reversed(rows), key=lambda row: row.is_target)
    saved = [
        f"{name} {timing.saved_bytes / last.elements:.1f}"
        for name, timing in last.timings.items()
        if timing.saved_bytes is not None
    ]
    if saved:
        text += f"\nBytes saved for backward per element, for {last.case}: {', '.join(saved)}.\n"
    return text


def write_tables(rows: Sequence[Row], device: str, folder: Path) -> str:
    text = f"{machine(device)}. Under a rival's name is its time over ours.\n"
    text += "".join(f"\n### {title}\n\n{_table(group)}" for title, group in _groups(rows).items())
    (folder / "kernels.md").write_text(text, encoding="utf-8")
    document = {"machine": machine(device), "rows": [asdict(row) for row in rows]}
    (folder / "kernels.json").write_text(json.dumps(document, indent=1))
    return text


def write_plot(rows: Sequence[Row], device: str, folder: Path) -> None:
    from matplotlib.figure import Figure

    groups = _groups(rows)
    heights = [len(group) + 3 for group in groups.values()]
    figure = Figure(figsize=(9, 1 + 0.22 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, group) in zip(panels, groups.items(), strict=True):
        for name, marker in zip(_rivals(group), "osD^", strict=False):
            panel.plot(
                [row.speedup(name) for row in group],
                [row.case for row in group],
                marker,
                label=name,
            )
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=title, xscale="log", ylim=(len(group) - 0.5, -0.5))
        panel.grid(alpha=0.3)
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    panels[-1].set_xlabel("the rival's time over ours: right of the line, precise is faster")
    figure.suptitle(machine(device))
    figure.savefig(folder / "kernels.png", dpi=90)
