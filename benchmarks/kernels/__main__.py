"""Times the ops beside their rivals, and writes kernels.md, kernels.json and kernels.png."""

import argparse
import ctypes
import importlib.util
import multiprocessing
import platform
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

from . import report, timing
from .cases import BACKWARD, FORWARD, SUITES, Case, name_of


def title(case: Case) -> str:
    return f"{name_of(case.dtype)} {'x'.join(map(str, case.shape))} {case.layout}"


def measure(case: Case, device: str, rounds: int, skipped: Collection[str]) -> Iterator[report.Row]:
    torch.compiler.reset()  # so that each case is compiled for its own shape
    inputs = timing.inputs_for(case, device)
    x = inputs[0]
    rivals = {name: rival for name, rival in case.rivals(x).items() if name not in skipped}
    copy_rate = None
    for i, which in enumerate(case.passes):
        prepared = {
            name: timing.preparation(rival, inputs, which)
            for name, rival in rivals.items()
            if which == FORWARD or rival.differentiable
        }
        # Timing backward alone keeps one result alive per call.
        max_calls = max(1, 2**30 // x.nbytes) if which == BACKWARD else timing.MAX_CALLS
        times = timing.interleaved(prepared, device, rounds, min(max_calls, timing.MAX_CALLS))
        if "copy" in times:
            copy_rate = 2 * x.nbytes / times["copy"][0]
        timings = {
            name: report.Timing(
                *time, None if which == FORWARD else timing.saved_bytes(rivals[name], x)
            )
            for name, time in times.items()
        }
        moved = case.traffic[i] * x.nbytes if case.traffic else None
        yield report.Row(
            case.op, title(case), which, case.is_target, x.numel(), moved, copy_rate, timings
        )


def keep_freed_memory() -> None:
    """Makes glibc's malloc a caching allocator, like torch's for CUDA.

    Otherwise chance decides whether a large tensor is reused memory or fresh pages, whose faults
    take longer than any of these kernels. Eager, with its many temporaries, gains most from this.
    """
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def measure_all(case: Case, options: argparse.Namespace) -> list[report.Row]:
    if not options.stock_malloc:
        keep_freed_memory()
    torch.manual_seed(0)
    return list(measure(case, options.device, options.rounds, options.skip))


def measure_apart(case: Case, options: argparse.Namespace) -> list[report.Row]:
    """On the CPU, each case gets a new process, so that it does not inherit another's heap."""
    if options.device == "cuda":
        return measure_all(case, options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure_all, case, options).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--suite", choices=SUITES, default="full")
    parser.add_argument("--only", default="", help="words that a case's op or title must contain")
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="RIVAL", help="rivals to leave out"
    )
    parser.add_argument("--stock-malloc", action="store_true", help="let malloc return memory")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    words = options.only.split()
    cases = [c for c in SUITES[options.suite]() if all(w in f"{c.op} {title(c)}" for w in words)]
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU is visible")
    if not cases or options.rounds < 2 or "precise" in options.skip:
        parser.error("this needs at least one case, two rounds, and `precise` itself")

    options.out.mkdir(parents=True, exist_ok=True)
    rows: list[report.Row] = []
    for case in (progress := tqdm(cases, unit="case")):
        progress.set_description(f"{case.op} {title(case)}")
        rows += measure_apart(case, options)
        tables = report.write_tables(rows, options.device, options.out)  # survives an interruption
    print(tables)
    if importlib.util.find_spec("matplotlib"):
        report.write_plot(rows, options.device, options.out)
    else:
        print("No plot: matplotlib is not installed.")


if __name__ == "__main__":
    main()
