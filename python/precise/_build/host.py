"""The C++ compiler, and what else a build needs from this machine."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from . import sources

# Checked here and not by pip, which would replace an older torch. See pyproject.toml.
OLDEST_TORCH = (2, 11)


class BuildError(RuntimeError):
    """Gives the cause of a failed build, and the fix."""


def torch_is_too_old() -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH


def instruction_set() -> str | None:
    """The one that this process uses, as `active_isa` finds it in C++. None if there is no choice."""
    if len(sources.INSTRUCTION_SETS) == 1:
        return None
    name = torch.backends.cpu.get_cpu_capability().lower()
    return name if name in sources.INSTRUCTION_SETS else "baseline"


def search_path() -> str:
    # pip's and conda's tools lie beside the interpreter, which is on PATH only once activated.
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _which(name: str) -> str | None:
    found = shutil.which(name, path=search_path())
    return found and os.path.abspath(found)  # the build runs in another folder


def _command(text: str) -> list[str]:
    """`text` is a program, whose path may have spaces, or a command such as `ccache g++`."""
    if program := _which(text):
        return [program]
    try:
        first, *rest = shlex.split(text)
    except ValueError:  # an open quote, or no word at all
        return []
    return [program, *rest] if (program := _which(first)) else []


def cxx() -> list[str]:
    text = os.environ.get("CXX", "c++")
    if not (command := _command(text)):
        raise BuildError(
            f"the C++ compiler `{text}` was not found. Install GCC or Clang (on Debian: "
            "`apt install g++`), or set CXX to one."
        )
    return command


def nvcc_flags() -> list[str]:
    """Passes the user's choice of compiler on to nvcc, unless nvcc has been given its own."""
    if "NVCC_CCBIN" in os.environ or "-ccbin" in os.environ.get("NVCC_PREPEND_FLAGS", ""):
        return []
    words = _command(os.environ.get("CXX") or os.environ.get("CC", ""))
    # nvcc takes one program, so a launcher in front of the compiler is left out.
    for i in reversed(range(len(words))):
        if program := _which(words[i]):
            return ["-ccbin", program, *(f"-Xcompiler={flag}" for flag in words[i + 1 :])]
    return []


def check_tools() -> None:
    if torch_is_too_old():
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise BuildError(f"torch {torch.__version__} is too old. Install {oldest} or later.")
    if sys.platform == "win32":
        raise BuildError("MSVC lacks the vector extensions that the kernels use. Use WSL.")
    cxx()
    if not _which("ninja"):
        raise BuildError("ninja was not found. Run `pip install ninja`.")
    headers = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (headers / "Python.h").exists():
        raise BuildError(
            f"Python.h is not in {headers}. Install Python's headers (on Debian: "
            "`apt install python3-dev`)."
        )
