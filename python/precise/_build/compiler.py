"""Compiles the extension with `torch.utils.cpp_extension`, in a process of its own.

`cpp_extension` reads its settings from the environment, some of them as it is imported, and loads
what it has built. A child process keeps all of that away from the user's.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from . import cuda, sources

MODULE_NAME = "_precise_C"
# Checked here and not by pip, which would replace an older torch. See pyproject.toml.
OLDEST_TORCH = (2, 11)

_WORKER = """
import json, sys
sys.path[:], arguments = json.loads(sys.argv[1])
from torch.utils import cpp_extension
cpp_extension.load(**arguments, verbose=True)
"""
# What a compiler or a linker says went wrong. If neither does, the log ends with Python's error.
_ERROR = re.compile(r"\b(error|fatal)( #\S+| *):|^(\S*/)?ld(\.\w+)?: |Killed")


class BuildError(RuntimeError):
    """Gives the cause of a failed build, and the fix."""


def _search_path() -> str:
    # pip's ninja lies beside the interpreter, which is not on PATH unless the venv is active.
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def check_tools() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise BuildError(f"torch {torch.__version__} is too old. Install {oldest} or later.")
    if sys.platform == "win32":
        raise BuildError("MSVC lacks the vector extensions that the kernels use. Use WSL.")
    compiler = os.environ.get("CXX", "c++")  # may be a command, such as `ccache g++`
    if not shutil.which(compiler.strip().partition(" ")[0], path=_search_path()):
        raise BuildError(
            f"the C++ compiler `{compiler}` was not found. Install GCC or Clang (on Debian: "
            "`apt install g++`), or set CXX to one."
        )
    if not shutil.which("ninja", path=_search_path()):
        raise BuildError("ninja was not found. Run `pip install ninja`.")
    headers = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (headers / "Python.h").exists():
        raise BuildError(
            f"Python.h is not in {headers}. Install Python's headers (on Debian: "
            "`apt install python3-dev`)."
        )


def _compiler_environment(folder: Path) -> dict[str, str]:
    """Some releases of torch take all of `CXX` as a program's name, so a command gets a script."""
    compiler = os.environ.get("CXX", "c++")
    if " " not in compiler:
        return {}
    script = folder / "precise-c++"
    script.write_text(f'#!/bin/sh\nexec {compiler} "$@"\n')
    script.chmod(0o755)
    # Found by name, because other releases would split a path at its spaces.
    return {"CXX": script.name, "PATH": os.pathsep.join([_search_path(), str(folder)])}


def compile_extension(folder: Path, toolkit: cuda.Toolkit | None, log: Path) -> Path:
    """Builds in the empty `folder` and returns the library."""
    flags = list(sources.CXX_FLAGS)
    environment = _compiler_environment(folder)
    if toolkit is not None:
        architectures = cuda.architectures(toolkit)
        environment |= {"CUDA_HOME": str(toolkit.home), "TORCH_CUDA_ARCH_LIST": architectures}
        flags.append(shlex.quote(f'-DPRECISE_CUDA_ARCHITECTURES="{architectures}"'))
    units = sources.write_units(folder, sources.units(cuda=toolkit is not None, python=True))
    arguments = {
        "name": MODULE_NAME,
        "sources": [str(unit) for unit in units],
        "extra_cflags": flags,
        "extra_cuda_cflags": sources.NVCC_FLAGS,
        "extra_include_paths": [str(sources.CSRC)],
        "build_directory": str(folder),
    }
    _run_worker(arguments, environment, log)
    return folder / f"{MODULE_NAME}.so"


def _run_worker(arguments: Mapping[str, Any], environment: Mapping[str, str], log: Path) -> None:
    log.unlink(missing_ok=True)  # the compilers of a killed build may still be writing to it
    with log.open("w") as output:
        result = subprocess.run(
            [sys.executable, "-c", _WORKER, json.dumps([list(map(str, sys.path)), arguments])],
            env={**os.environ, "PATH": _search_path(), **environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            check=False,
        )
    if result.returncode != 0:
        lines = log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if _ERROR.search(line)] or lines[-1:]
        raise BuildError(
            "the build failed:\n"
            + "".join(f"  {line[:300]}\n" for line in errors[:3])
            + f"The whole log is {log}. Set CXX to a compiler that this torch supports, MAX_JOBS=1 "
            "if memory ran out, or PRECISE_NO_CUDA=1 if nvcc failed."
        )
