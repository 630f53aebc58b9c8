"""Builds in place, then tests, sanitizes and times the kernels on a GPU, in under 8 minutes.

It needs torch, nvcc, pytest and hypothesis, but neither pip nor a network. Each stage is a process
of its own, with a time limit and a log. report.md is written anew after each.
"""

import argparse
import contextlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROBE_SECONDS = 20
GRACE_SECONDS = 4  # for an interrupted stage to say how far it got
LOG_LINES = 30


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # it also gets whatever time the stages before it have left
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    needs_build: bool = True
    tables: str | None = None  # a Markdown file that it writes, and the report includes


@dataclass(frozen=True)
class Result:
    stage: Stage
    outcome: str
    seconds: float = 0


def plan(out: Path, rehearse: bool) -> list[Stage]:
    python = sys.executable
    device = ["--device", "cpu" if rehearse else "cuda"]
    # With -v, the log of a crash names the test.
    pytest = [python, "-m", "pytest", "tests/ops", "-v", "-rfE", "--tb=short", "--durations=3"]
    workers = min(8, (os.cpu_count() or 1) // 2)
    parallel = ["-n", str(workers)] if workers > 1 and importlib.util.find_spec("xdist") else []
    threads = {"OMP_NUM_THREADS": "2"} if parallel else {}
    # A rehearsal only lists the tests on huge tensors, which need 17 GB.
    huge = [*pytest, *device, "-m", "slow", *(["--collect-only"] if rehearse else [])]
    # Without a GPU these tests are all skipped, which still shows that they can be collected.
    cuda_tests = [*pytest, *parallel, "--device", "cuda"]
    cpu_only = {**threads, "CUDA_VISIBLE_DEVICES": ""}
    timing = [*device, "--out", str(out)]
    benchmark = [python, "-m", "benchmarks.kernels", *timing, "--suite"]
    sweep = [python, "-m", "benchmarks.kernels.sweep", *timing]

    def sanitize(tool: str) -> Stage:
        folders = [*os.get_exec_path(), os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"]
        found = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
        sanitizer = [found or "compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        sanitizer += ["--kernel-name", "kns=precise"]
        script = [python, "tools/every_kernel.py", *device]
        # Within one of the caching allocator's blocks, no access is out of bounds.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return Stage(tool, 30, script if rehearse else sanitizer + script, uncached)

    return [
        Stage("build", 100, [python, "-m", "precise", *([] if rehearse else ["--require-cuda"])]),
        Stage("cuda-tests", 70, cuda_tests, threads),
        Stage("huge-tests", 30, huge),
        sanitize("memcheck"),
        sanitize("racecheck"),
        Stage(
            "benchmark", 90, [*benchmark, "smoke" if rehearse else "gpu-check"], tables="kernels.md"
        ),
        Stage(
            "sweep", 30, [*sweep, *(["--suite", "smoke"] if rehearse else [])], tables="sweep.md"
        ),
        # Machines with a GPU tend to have instruction sets, such as AVX-512, that others lack.
        Stage("cpu-tests", 65, [*pytest, *parallel], cpu_only, needs_build=False),
    ]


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


def _stop(process: subprocess.Popen[bytes]) -> None:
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


def run_stage(stage: Stage, seconds: float, environment: Mapping[str, str], out: Path) -> Result:
    start = time.monotonic()
    with (out / f"{stage.name}.log").open("w") as log:
        print("$", shlex.join(stage.command), file=log, flush=True)
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env={**environment, **stage.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            status = process.wait(seconds)
            outcome = f"FAILED with status {status}" if status else "passed"
        except OSError as error:
            outcome = f"FAILED to start: {error}"
        except subprocess.TimeoutExpired:
            _stop(process)
            outcome = "TIMED OUT"
    return Result(stage, outcome, time.monotonic() - start)


def write_report(heading: str, results: Sequence[Result], out: Path) -> None:
    lines = ["# GPU check", "", heading, "", "| Stage | Outcome | Seconds |", "|---|---|---:|"]
    lines += [f"| {r.stage.name} | {r.outcome} | {r.seconds:.0f} |" for r in results]
    for result in results:
        stage = result.stage
        if not (log := out / f"{stage.name}.log").exists():
            continue
        lines += ["", f"## {stage.name}", ""]
        has_tables = stage.tables is not None and (out / stage.tables).exists()
        if result.outcome != "passed" or not has_tables:
            command, *output = log.read_text(errors="replace").splitlines()
            tail = [line[:200] for line in output[-LOG_LINES:]]
            lines += [f"The end of {log.name}:", "", "```", command, *tail, "```", ""]
        if has_tables:
            lines.append((out / stage.tables).read_text(encoding="utf-8"))
    (out / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def run(
    stages: Sequence[Stage],
    heading: str,
    out: Path,
    only: Sequence[str] = (),
    slowdown: float = 1,
) -> bool:
    """Runs the build and the stages in `only`, or all. Returns whether each of those passed."""
    environment = dict(os.environ, PYTHONUNBUFFERED="1")
    environment.pop("PRECISE_NO_BUILD", None)
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")])
    )
    cache = environment.setdefault("TORCH_EXTENSIONS_DIR", str(ROOT / "build/torch_extensions"))
    chosen = [stage for stage in stages if not only or stage.name in ("build", *only)]
    for stage in stages:  # an earlier run's results must not pass for this one's
        for name in filter(None, [f"{stage.name}.log", stage.tables]):
            (out / name).unlink(missing_ok=True)

    results = {stage.name: Result(stage, "not reached") for stage in chosen}
    write_report(heading, list(results.values()), out)
    began, built = time.time(), True
    deadline = time.monotonic() + slowdown * sum(s.seconds for s in stages if s not in chosen)
    for stage in chosen:
        deadline += slowdown * stage.seconds
        print(f"{stage.name + ':':12}", end="", flush=True)
        if stage.needs_build and not built:
            result = Result(stage, "SKIPPED: the build failed")
        else:
            result = run_stage(stage, deadline - time.monotonic(), environment, out)
        if stage.name == "build":
            for log in Path(cache).glob("precise/*/*.log"):
                if log.stat().st_mtime >= began - 1:
                    shutil.copy(log, out / "compiler.log")
            if not (built := result.outcome == "passed"):
                environment["PRECISE_NO_CUDA"] = "1"  # the CPU tests can then build for themselves
        results[stage.name] = result
        print(f"{result.outcome} ({result.seconds:.0f} s)", flush=True)
        write_report(heading, list(results.values()), out)
    return all(result.outcome == "passed" for result in results.values())


def find_gpu(seconds: float) -> str:
    """The card's name. Asks in a child, so that this process holds none of the card's memory."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise LookupError(f"torch did not answer in {seconds:.0f} s") from None
    if probe.returncode != 0:
        raise LookupError(probe.stderr.strip().rpartition("\n")[2])
    return probe.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the report")
    parser.add_argument("--rehearse", action="store_true", help="run all that needs no GPU")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        choices=[stage.name for stage in plan(Path(), rehearse=False)],
        help="build, then run only these stages; they inherit the others' time",
    )
    parser.add_argument(
        "--slowdown", type=float, default=1, help="multiplies each time limit, for a slow machine"
    )
    options = parser.parse_args()
    if not options.slowdown > 0:
        parser.error("--slowdown must be positive")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    if options.rehearse:
        heading = "A rehearsal on the CPU. No CUDA kernel and no sanitizer ran."
    else:
        try:
            heading = f"On {find_gpu(PROBE_SECONDS * options.slowdown)}."
        except LookupError as reason:
            message = f"No GPU is usable ({reason}), so nothing ran. --rehearse needs none."
            (out / "report.md").write_text(f"# GPU check\n\n{message}\n", encoding="utf-8")
            sys.exit(message)
    print(heading)
    passed = run(plan(out, options.rehearse), heading, out, options.only, options.slowdown)
    print(f"The report is {out / 'report.md'}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
