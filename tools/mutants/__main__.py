"""Plants small faults in the CUDA kernels and launch plans, and lists those that no test notices.

It fails unless survivors.txt says of each of them why it changes no result.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from precise._build import sources

from . import planting, rules, trials
from .rules import Mutant

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build/mutants"
SURVIVORS = Path(__file__).with_name("survivors.txt")
FILES = "ops/*/cuda.cu", "ops/*/cuda_*.h", "ops/*/*.cuh", "kernel/cuda/*"


def read_reasons(text: str) -> dict[str, str]:
    """A mutant's name takes one line, and its reason the next, indented."""
    return dict(re.findall(r"^([^#\s].*)\n +(\S.*)", text, re.MULTILINE))


def report(killers: Mapping[Mutant, str | None], reasons: Mapping[str, str]) -> bool:
    """Prints the outcome. Returns whether every survivor is explained."""
    survivors = [mutant for mutant, killer in killers.items() if killer is None]
    unexplained = [mutant for mutant in survivors if mutant.name not in reasons]
    for mutant in survivors:
        reason = reasons.get(mutant.name, f"UNEXPLAINED: {mutant.rule} on line {mutant.line}")
        print(f"{mutant.name}\n    {reason}")
    for mutant, killer in killers.items():
        if killer and mutant.name in reasons:
            print(f"Recorded as a survivor, but killed by {killer}: {mutant.name}")
    print(f"\n{'File':36}Mutants  Survivors")
    for file, count in Counter(mutant.file for mutant in killers).items():
        print(f"{file:36}{count:7}{sum(mutant.file == file for mutant in survivors):11}")
    kills = Counter(filter(None, killers.values()))
    print(
        f"\n{len(killers)} mutants. Killed:", *(f"{n} by {k};" for k, n in kills.items()), end=" "
    )
    print(f"survived: {len(survivors)}, of which {len(unexplained)} unexplained.")
    return not unexplained


def build_native_tests(copy: Path, jobs: int) -> Sequence[Path]:
    folder = WORK / "native"
    options = ["-G", "Ninja", f"-DPython3_EXECUTABLE={sys.executable}", f"-DMUTANTS={copy}"]
    subprocess.run(["cmake", "-S", ROOT / "tests/native", "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", str(jobs)], check=True)
    return sorted(folder.glob("*_test"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that a mutant's name has to contain")
    parser.add_argument("--new", action="store_true", help="leave out the recorded survivors")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be positive")

    sys.path.append(str(ROOT / "tests"))
    from emulator import backend

    texts = {name: (sources.CSRC / name).read_bytes() for name in sources.find(*FILES)}
    found = [mutant for name, text in texts.items() for mutant in rules.find_mutants(name, text)]
    includes = [*backend.INCLUDES, *map(Path, cpp_extension.include_paths())]
    planted = planting.plant(texts, found, WORK / "csrc", includes)
    print(f"Planted {len(planted)} mutants. {len(found) - len(planted)} more did not compile.")

    reasons = read_reasons(SURVIVORS.read_text(encoding="utf-8"))
    for name in reasons.keys() - {mutant.name for mutant in planted}:
        print(f"Recorded as a survivor, but no longer planted: {name}")
    chosen = [
        mutant
        for mutant in planted
        if re.search(options.only, mutant.name) and not (options.new and mutant.name in reasons)
    ]
    if not chosen:
        parser.error("no mutant matches")

    torch.set_num_threads(1)  # a fork has no other thread
    native = [*map(trials.native_test, build_native_tests(WORK / "csrc", options.jobs))]
    backend.mutants = WORK / "csrc"
    plugin = trials.Trials(Path(backend.build().__file__), chosen, native, options.jobs)
    arguments = ["--device=emulated", "--quiet", "--capture=no", "-p", "no:faulthandler"]
    if pytest.main([str(ROOT / "tests/differential"), *arguments], [plugin]):
        sys.exit("The tests have to pass without a mutant.")
    sys.exit(0 if report(plugin.killers, reasons) else 1)


if __name__ == "__main__":
    main()
