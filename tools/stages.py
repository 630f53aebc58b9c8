"""Runs commands one after another within one time budget, and reports on them.

Whenever the run ends, even by a kill, the output folder holds report.md, logs.zip and at most the
log of the stage that was running.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import time
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 4  # for an interrupted stage to say how far it got
PASSED, INTERRUPTED = "passed", "INTERRUPTED"


@dataclass(frozen=True)
class Stage:
    name: str
    share: float  # the most that it may take of the time that is left when it starts
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    tables: Path | None = None  # a Markdown file that it writes, and the report includes


def _family(pid: int) -> list[int]:
    """A process and its descendants. A process group would miss ninja's, which have their own."""
    parents = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            parents[int(file.parent.name)] = int(file.read_bytes().rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupts first, so that pytest prints the failures that it has met."""
    family = _family(process.pid)
    process.send_signal(signal.SIGINT)
    try:
        process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        family += _family(process.pid)
    for pid in set(family):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
        process.wait(1)


def _execute(stage: Stage, seconds: float, environment: Mapping[str, str], log: Path) -> str:
    with log.open("w") as file:
        print("$", shlex.join(stage.command), file=file, flush=True)
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env={**environment, **stage.environment},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            return f"FAILED to start: {error}"
    try:
        status = process.wait(seconds)
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
        stop(process)
        return INTERRUPTED if isinstance(reason, KeyboardInterrupt) else "TIMED OUT"
    return f"FAILED with status {status}" if status else PASSED


class Run:
    """The stages named in `names`, which have `seconds` between them."""

    def __init__(
        self, title: str, names: Sequence[str], seconds: float, out: Path, env: Mapping[str, str]
    ) -> None:
        self.title, self.out, self.environment = title, out, dict(env)
        self.deadline = time.monotonic() + seconds
        self.outcomes = dict.fromkeys(names, ("not reached", 0.0))
        self.sections: list[str] = []
        out.mkdir(parents=True, exist_ok=True)
        (out / "logs.zip").unlink(missing_ok=True)  # an earlier run's
        self._write()

    @property
    def passed(self) -> bool:
        return all(outcome == PASSED for outcome, _ in self.outcomes.values())

    def execute(self, stage: Stage) -> bool:
        """Returns whether the stage passed. Without time left, it is not reached."""
        start = time.monotonic()
        if start >= self.deadline:
            return False
        is_last = stage.name == list(self.outcomes)[-1]
        limit = (self.deadline - start) * (1 if is_last else stage.share)
        log = self.out / f"{stage.name}.log"
        outcome = _execute(stage, limit, self.environment, log)

        lines = log.read_text(errors="replace").splitlines()
        tail = [line[:200] for line in lines[-(8 if outcome == PASSED else 30) :]]
        self.sections += [f"## {stage.name}", "\n".join(["```", *tail, "```"])]
        if stage.tables and stage.tables.exists():
            self.sections.append(stage.tables.read_text(encoding="utf-8"))
        self.archive(log)
        log.unlink()
        self.record(stage.name, outcome, time.monotonic() - start)
        if outcome == INTERRUPTED:
            self.deadline = start
        return outcome == PASSED

    def record(self, name: str, outcome: str, seconds: float = 0) -> None:
        self.outcomes[name] = outcome, seconds
        print(f"{name + ':':12}{outcome} ({seconds:.0f} s)", flush=True)
        self._write()

    def archive(self, *files: Path) -> None:
        with zipfile.ZipFile(self.out / "logs.zip", "a", zipfile.ZIP_DEFLATED) as archive:
            for file in files:
                if file.name not in archive.namelist():
                    archive.write(file, file.name)

    def report(self) -> str:
        """The summary comes last, where it is seen even if only the end of the output is kept."""
        table = ["| Stage | Outcome | Seconds |", "|---|---|---:|"]
        table += [
            f"| {name} | {outcome} | {s:.0f} |" for name, (outcome, s) in self.outcomes.items()
        ]
        return "\n\n".join([f"# {self.title}", *self.sections, "## Summary", "\n".join(table)])

    def _write(self) -> None:
        (self.out / "report.md").write_text(self.report() + "\n", encoding="utf-8")
