"""Compiles the extension with `torch.utils.cpp_extension`, in a process of its own.

`cpp_extension` reads its settings from the environment, some of them as it is imported, and loads
what it has built. A child process keeps all of that away from the user's.
"""

import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import host, sources, workspace
from .host import BuildError
from .toolkit import Cuda

MODULE_NAME = "_precise_C"

_WORKER = """
import json, sys
sys.path[:], arguments = json.loads(sys.argv[1])
from torch.utils import cpp_extension
cpp_extension.load(**arguments, verbose=True)
"""
# What a compiler or a linker says went wrong. If neither does, the log ends with Python's error.
_ERROR = re.compile(r"\b(error|fatal)( #\S+| *):|^(\S*/)?ld(\.\w+)?: |Killed")
_STEP = re.compile(r"\[(\d+)/(\d+)\] ")


def say(message: str) -> None:
    print(f"precise: {message}", file=sys.stderr, flush=True)


def short_hash(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def signature(cuda: Cuda | None) -> str:
    """Changes when a compiler is changed, replaced or set up differently."""
    command = host.cxx()
    facts: list[object] = [command, os.stat(command[0]).st_mtime_ns]
    if cuda is not None:
        settings = sorted(item for item in os.environ.items() if item[0].startswith("NVCC_"))
        facts += [cuda, cuda.toolkit.nvcc.stat().st_mtime_ns, host.nvcc_flags(), settings]
    return short_hash(*facts)


def _shared_objects() -> dict[str, str]:
    """The units that compile to the same code with and without CUDA, and their objects' names."""
    without, with_cuda = (sources.units(cuda=cuda, python=True) for cuda in (False, True))
    return {
        name: f"{Path(name).stem}.o"
        for name, included in without.items()
        if included == with_cuda.get(name) and not any(s.startswith("python/") for s in included)
    }


def finished_objects(work: Path) -> list[Path]:
    """What another build can reuse from the one in `work`, even if that one failed."""
    record = work / ".ninja_log"
    finished = record.read_text(errors="replace").split() if record.exists() else []
    return [work / name for name in _shared_objects().values() if name in finished]


def compile_extension(
    work: Path, earlier: Path, cuda: Cuda | None, log: Path, only_isa: str | None = None
) -> Path:
    """Builds in the empty folder `work`, with the objects in `earlier`, and returns the library."""
    reused = {u: earlier / o for u, o in _shared_objects().items() if (earlier / o).exists()}
    units = sources.units(cuda=cuda is not None, python=True, only_isa=only_isa)
    units = {name: included for name, included in units.items() if name not in reused}
    with workspace.opened(work) as space:
        flags, nvcc_flags = list(sources.CXX_FLAGS), list(sources.NVCC_FLAGS)
        if only_isa:
            flags.append(f"-DPRECISE_ONLY_ISA={only_isa}")
        environment = {name: value for name, value in os.environ.items() if name != "CC"}
        environment |= {"CXX": space.cxx(), "PATH": host.search_path(), "NINJA_STATUS": "[%f/%t] "}
        if cuda is not None:
            environment["CUDA_HOME"] = str(space.cuda_home(cuda.toolkit))
            flags.append(shlex.quote(f'-DPRECISE_CUDA_ARCHITECTURES="{cuda.code}"'))
            flags += [f"-isystem {space.plain(folder)}" for folder in cuda.toolkit.includes]
            nvcc_flags += [flag for each in cuda.code.architectures for flag in each.nvcc_flags()]
        arguments = {
            "name": MODULE_NAME,
            "sources": [str(unit) for unit in sources.write_units(space.folder, units)],
            "extra_cflags": flags,
            "extra_cuda_cflags": nvcc_flags,
            "extra_ldflags": [str(space.plain(file)) for file in reused.values()],
            "extra_include_paths": [str(space.plain(sources.CSRC))],
            "build_directory": str(space.folder),
        }
        # torch names its headers and libraries by the path that it was imported from.
        path = [str(space.plain(Path(entry).absolute())) for entry in sys.path]
        _run_worker([path, arguments], environment, log)
    return work / f"{MODULE_NAME}.so"


def _run_worker(task: list[Any], environment: Mapping[str, str], log: Path) -> None:
    start, lines = time.monotonic(), []
    with (
        log.open("w", buffering=1, errors="replace") as file,
        subprocess.Popen(
            [sys.executable, "-c", _WORKER, json.dumps(task)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as worker,
    ):
        try:
            for line in worker.stdout or ():
                file.write(line)
                lines.append(line.rstrip())
                if step := _STEP.match(line):
                    say(f"step {step[1]} of {step[2]} ended at {time.monotonic() - start:.0f} s")
        except BaseException:
            worker.send_signal(signal.SIGINT)
            raise
    if worker.returncode != 0:
        errors = [line for line in lines if _ERROR.search(line)] or lines[-1:]
        raise BuildError(
            "the build failed:\n"
            + "".join(f"  {line[:300]}\n" for line in errors[:3])
            + f"The whole log is {log}. Set CXX to a compiler that this torch supports, or "
            "MAX_JOBS=1 if memory ran out."
        )
