"""Times the ops beside their rivals, and writes kernels.md, kernels.json and kernels.png."""

import argparse
import ctypes
import importlib.util
import multiprocessing
import platform
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

from . import report, timing
from .case import BACKWARD, BOTH, FORWARD, Case
from .cases import SUITES, suite


def is_timed(rival: str, options: argparse.Namespace) -> bool:
    is_chosen = rival in options.rivals or not options.rivals
    return rival == "precise" or (is_chosen and rival not in options.skip)


def measure(case: Case, options: argparse.Namespace) -> Iterator[report.Row]:
    torch.compiler.reset()  # so that each case is compiled for its own shape
    device, rounds = options.device, options.rounds
    inputs = timing.inputs_for(case, device)
    x = inputs[0]
    rivals = {name: rival for name, rival in case.rivals(x).items() if is_timed(name, options)}
    copy_rate = None
    for i, which in enumerate(case.passes):
        if which not in options.passes:
            continue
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
        # One row of a table is enough to show what backward keeps.
        shows_saved = which != FORWARD and case.is_headline
        timings = {
            name: report.Timing(*time, timing.saved_bytes(rivals[name], x) if shows_saved else None)
            for name, time in times.items()
        }
        moved = case.traffic[i] * x.nbytes if case.traffic else None
        targets = {t.rival: t.ratio for t in case.targets if t.which == which and t.rival in times}
        yield report.Row(
            case.op,
            case.title,
            which,
            case.is_headline,
            x.numel(),
            moved,
            copy_rate,
            timings,
            targets,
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
    if options.caching_malloc:
        keep_freed_memory()
    torch.manual_seed(0)
    return list(measure(case, options))


def measure_apart(case: Case, options: argparse.Namespace) -> list[report.Row]:
    """On the CPU, each case gets a new process, so that it does not inherit another's heap."""
    if options.device == "cuda":
        return measure_all(case, options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure_all, case, options).result()


def parse() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add, passes = parser.add_argument, [FORWARD, BACKWARD, BOTH]
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--suite", choices=SUITES, default="full")
    add(
        "--only",
        nargs="+",
        default=[""],
        metavar="WORDS",
        help="keep a case if its op and title have all the words of one of these",
    )
    add("--rivals", nargs="+", default=[], metavar="RIVAL", help="time only these beside ours")
    add("--skip", nargs="+", default=[], metavar="RIVAL", help="rivals to leave out")
    add("--passes", nargs="+", choices=passes, default=passes)
    malloc = parser.add_mutually_exclusive_group()
    malloc.add_argument("--stock-malloc", action="store_true", help="the default")
    malloc.add_argument(
        "--caching-malloc", action="store_true", help="have malloc keep freed memory"
    )
    add("--rounds", type=int, default=11)
    add("--list", action="store_true", help="print the cases, and time nothing")
    add("--no-plot", dest="plot", action="store_false")
    add("--out", type=Path, default=Path("results"))
    options = parser.parse_args()

    def is_wanted(case: Case) -> bool:
        text = f"{case.op} {case.title}"
        is_named = any(all(word in text for word in words.split()) for words in options.only)
        return is_named and any(which in options.passes for which in case.passes)

    cases = list(filter(is_wanted, suite(options.suite)))
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU is visible")
    if not cases or options.rounds < 2 or "precise" in options.skip:
        parser.error("this needs at least one case, two rounds, and `precise` itself")
    return options, cases


def warm_up(cases: list[Case], options: argparse.Namespace) -> None:
    """Does once what would take seconds in each case's process, on no thread that a fork loses."""
    torch.ops.precise.srelu(torch.ones(1))  # loads the kernels
    importlib.import_module("torch.fx.experimental.symbolic_shapes")  # as the first backward does
    if is_timed("compile", options) and any(c.is_headline or "compiled" in c.op for c in cases):
        importlib.import_module("torch._inductor.config").compile_threads = 1
        torch.compile(lambda x: x + 1, options={"fx_graph_cache": False})(torch.ones(16))


def main() -> None:
    options, cases = parse()
    if options.list:
        print("\n".join(f"{case.op}: {case.title}" for case in cases))
        return
    options.out.mkdir(parents=True, exist_ok=True)
    if options.device == "cpu":
        warm_up(cases, options)
    setting = report.machine(options.device)
    if options.device == "cpu":
        setting += ", caching malloc" if options.caching_malloc else ", stock malloc"
    rows: list[report.Row] = []
    for case in (progress := tqdm(cases, unit="case", disable=None)):
        progress.set_description(f"{case.op} {case.title}")
        rows += measure_apart(case, options)
        tables = report.write_tables(rows, setting, options.out)  # survives an interruption
    print(tables)
    if options.plot and importlib.util.find_spec("matplotlib"):
        report.write_plot(rows, setting, options.out)
    elif options.plot:
        print("No plot: matplotlib is not installed.")


if __name__ == "__main__":
    main()
