"""Writes copies of the sources that hold all their mutants, each behind a run-time switch.

One build then serves every mutant, and trying one costs only the tests up to the first failure.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from .rules import Mutant

SWITCH = Path(__file__).with_name("planted.h")


def with_switches(source: bytes, mutants: Sequence[Mutant]) -> tuple[bytes, dict[Mutant, range]]:
    """The copy, with every line where it was, and the bytes that each mutant takes in it.

    `mutants` are ordered by their start, the outer one first.
    """
    copy = bytearray(f'#include "{SWITCH}"\n#line 1\n'.encode())
    spans, pending = {}, list(reversed(mutants))

    def write(position: int, end: int) -> None:
        while pending and pending[-1].start < end:
            mutant = pending.pop()
            copy.extend(source[position : mutant.start])
            begin, switch = len(copy), f"PLANTED({mutant.number}u)"
            if mutant.replacement:
                cast = "bool" if mutant.replacement in ("true", "false") else ""
                opening, closing = f"({switch} ? ({mutant.replacement}) : {cast}(", "))"
            else:
                opening, closing = f"{{ if (!{switch}) ", " }"
            copy.extend(opening.encode())
            write(mutant.start, mutant.end)
            copy.extend(closing.encode())
            spans[mutant], position = range(begin, len(copy)), mutant.end
        copy.extend(source[position:end])

    write(0, len(source))
    return bytes(copy), spans


def _blamed(log: str, folder: Path, spans: Mapping[Mutant, range]) -> set[Mutant]:
    """For each error, the innermost mutant at the first of its places that has one."""
    place = re.compile(rf"^{re.escape(str(folder))}/(\S+?):(\d+):(\d+): (.*)", re.MULTILINE)
    blamed, settled = set(), True
    for file, line, column, message in place.findall(log):
        settled &= not re.match(r"error|\s+required from here", message)
        lines = (folder / file).read_bytes().splitlines(keepends=True)
        offset = sum(map(len, lines[: int(line) + 1])) + int(column) - 1
        around = [m for m, span in spans.items() if m.file == file and offset in span]
        if around and not settled:
            blamed.add(min(around, key=lambda m: len(spans[m])))
            settled = True
    return blamed


def _draft(
    sources: Mapping[str, bytes], mutants: Sequence[Mutant], folder: Path, includes: Sequence[Path]
) -> list[Mutant]:
    kept = list(mutants)
    compiler = [os.environ.get("CXX", "c++"), "-xc++", "-std=c++17", "-fsyntax-only", "-w"]
    compiler += ["-Werror=narrowing", *(f"-I{path}" for path in [folder, *includes])]
    unchecked = [name for name in sources if name.endswith(".cu")]
    while True:
        spans = {}
        for name, source in sources.items():
            copy, in_file = with_switches(source, [m for m in kept if m.file == name])
            spans |= in_file
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(copy)
        while unchecked:
            run = subprocess.run([*compiler, folder / unchecked[0]], capture_output=True, text=True)
            if run.returncode:
                break
            unchecked.pop(0)
        else:
            return kept
        if not (invalid := _blamed(run.stderr, folder, spans)):
            raise RuntimeError(f"{unchecked[0]} does not compile:\n{run.stderr[:4000]}")
        kept = [mutant for mutant in kept if mutant not in invalid]


def plant(
    sources: Mapping[str, bytes], mutants: Sequence[Mutant], folder: Path, includes: Sequence[Path]
) -> list[Mutant]:
    """Writes the copies to `folder`, and returns the mutants in them: all that compile.

    A copy that is up to date is left alone, so that only the kernels that have changed are rebuilt.
    """
    with tempfile.TemporaryDirectory() as drafts:
        kept = _draft(sources, mutants, Path(drafts), includes)
        for name in sources:
            copy, text = folder / name, Path(drafts, name).read_bytes()
            if not copy.exists() or copy.read_bytes() != text:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(text)
    return kept
