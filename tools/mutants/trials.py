"""Runs tests against one mutant after another, each in a fork of one warm process."""

import ctypes
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest
from tqdm import tqdm

from .rules import Mutant

_PLACES = 1 << 16  # as in planted.h
_SPARE_BYTES = 2 << 30  # a mutant may ask for any amount of scratch memory
_FAILED, _FAILED_NATIVELY = 101, 102
# By the exit status of a mutant's fork.
_KILLERS = {
    0: None,
    _FAILED: "a test in Python",
    _FAILED_NATIVELY: "a native test",
    -signal.SIGPROF: "a hang",
}


def _limit_cpu_time(usual_seconds: float) -> None:
    """Ends this process if it takes far longer than usual, however busy the machine is."""
    signal.setitimer(signal.ITIMER_PROF, 1 + 3 * usual_seconds)


def _limit_memory() -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


def _children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


@dataclass(frozen=True)
class Test:
    reaches: Callable[[Mutant], bool]
    passes: Callable[[Mutant], bool]  # called in a fork


def native_test(program: Path) -> Test:
    """A program of tests/native. It is named after the op whose kernels it runs."""
    before = _children_seconds()
    subprocess.run([program], check=True, stdout=subprocess.DEVNULL)
    seconds = _children_seconds() - before
    folder = f"ops/{program.name.removesuffix('_test')}/"

    def passes(mutant: Mutant) -> bool:
        def prepare() -> None:
            _limit_cpu_time(seconds)
            unlimited = resource.getrlimit(resource.RLIMIT_AS)[
                1
            ]  # the sanitizer reserves terabytes
            resource.setrlimit(resource.RLIMIT_AS, (unlimited, unlimited))

        options = f"symbolize=0:detect_leaks=0:hard_rss_limit_mb={_SPARE_BYTES >> 20}"
        variables = {"PLANTED_MUTANT": str(mutant.number), "ASAN_OPTIONS": options}
        return (
            subprocess.run([program], env=os.environ | variables, preexec_fn=prepare).returncode
            == 0
        )

    return Test(lambda m: m.file.startswith((folder, "kernel/")), passes)


class Trials:
    """A pytest plugin. The collected tests have to pass, and are then run against each mutant."""

    def __init__(self, library: Path, mutants: Sequence[Mutant], later: Sequence[Test], jobs: int):
        symbols = ctypes.CDLL(str(library))
        self.switch = ctypes.c_uint32.in_dll(symbols, "planted_mutant")
        self.reached = (ctypes.c_bool * _PLACES).in_dll(symbols, "planted_reached")
        self.mutants, self.later, self.jobs = mutants, later, jobs
        self.killers: dict[Mutant, str | None] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """A fork ends at its first failure, before pytest spends time on describing it."""
        skipped = pytest.skip.Exception, pytest.xfail.Exception
        if self.switch.value and call.excinfo and not call.excinfo.errisinstance(skipped):
            os._exit(_FAILED)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        tests = [self._measure(item) for item in session.items]
        if not session.testsfailed:
            outcomes = self._try_all([*tests, *self.later])
            self.killers = dict(
                tqdm(outcomes, total=len(self.mutants), unit="mutant", disable=None)
            )
        return True

    def _measure(self, item: pytest.Item) -> Test:
        def run() -> None:  # naming the session as what comes next keeps its fixtures
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.session)

        def passes(_: Mutant) -> bool:
            _limit_cpu_time(seconds)
            run()
            return True

        ctypes.memset(self.reached, 0, _PLACES)
        before = time.process_time()
        run()
        seconds, reached = time.process_time() - before, bytes(self.reached)
        return Test(lambda mutant: bool(reached[mutant.number % _PLACES]), passes)

    def _try_all(self, tests: Sequence[Test]) -> Iterator[tuple[Mutant, str | None]]:
        forks: dict[int, Mutant] = {}
        pending = list(reversed(self.mutants))
        while pending or forks:
            if pending and len(forks) < self.jobs:
                forks[self._fork(pending[-1], tests)] = pending[-1]
                pending.pop()
                continue
            pid, status = os.wait()
            code = os.waitstatus_to_exitcode(status)
            if code == 0:
                tqdm.write(f"Survived: {forks[pid].name}")
            yield forks.pop(pid), _KILLERS.get(code, "a crash")

    def _fork(self, mutant: Mutant, tests: Sequence[Test]) -> int:
        if pid := os.fork():
            return pid
        try:
            for stream in 1, 2:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            _limit_memory()
            self.switch.value = mutant.number
            if not all(test.passes(mutant) for test in tests if test.reaches(mutant)):
                os._exit(_FAILED_NATIVELY)
        finally:  # a fault of this tool must not pass for a kill
            os._exit(0)
