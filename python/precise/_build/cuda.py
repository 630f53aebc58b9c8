"""Finds the CUDA toolkit and decides which cards to compile for, without initialising CUDA."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

# Newer cards compile the PTX when they first run a kernel.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


class NoToolkitError(Exception):
    """Says why the CUDA kernels cannot be built here."""


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str


def why_unwanted() -> str | None:
    """Why no CUDA kernels are wanted, whatever toolkit there may be."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if os.environ.get("PRECISE_NO_CUDA") == "1":
        return "PRECISE_NO_CUDA=1 is set"
    return None


def find_toolkit() -> Toolkit:
    if reason := why_unwanted():
        raise NoToolkitError(reason)
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    search = [f"{home}/bin" for home in homes if home] + [*os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(search))
    if nvcc is None:
        raise NoToolkitError("nvcc was not found; put it on PATH, or set CUDA_HOME")

    # The nvcc on PATH may be a wrapper outside its toolkit, so ask it rather than look around it.
    command = [nvcc, "--dryrun", "-c", "probe.cu"]
    plan = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    home = re.search(r"^#\$ _HERE_=(.*)$", plan, re.MULTILINE)
    version = re.search(r"__CUDACC_VER_MAJOR__=(\d+) -D__CUDACC_VER_MINOR__=(\d+)", plan)
    if home is None or version is None:
        raise NoToolkitError(f"`{' '.join(command)}` did not name a toolkit: {plan.strip()[-200:]}")
    if version[1] != str(torch.version.cuda).partition(".")[0]:
        raise NoToolkitError(
            f"{nvcc} is CUDA {version[1]}.{version[2]}, but torch was built with CUDA "
            f"{torch.version.cuda}; set CUDA_HOME to a toolkit of the same major version"
        )
    return Toolkit(Path(home[1]).parent, f"{version[1]}.{version[2]}")


def gpu_models() -> list[str]:
    """The kinds of card in this machine. Asking CUDA instead would make a later fork unsafe."""
    files = Path("/proc/driver/nvidia/gpus").glob("*/information")
    return sorted({file.read_text().partition("\n")[0].removeprefix("Model:").strip() for file in files})


def requested_architectures() -> str:
    return ";".join(os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split())


def architectures() -> str:
    """TORCH_CUDA_ARCH_LIST, else the visible cards', else the default list."""
    if requested := requested_architectures():
        return requested
    # The binary is stored for all cards of this machine, whichever this process may use.
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    probe = (
        "import torch\n"
        "for i in range(torch.cuda.device_count()):\n"
        "    print('%d.%d' % torch.cuda.get_device_capability(i))"
    )
    result = subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True, env=environment, check=False
    )
    visible = sorted(set(re.findall(r"^\d+\.\d$", result.stdout, re.MULTILINE)), key=float)
    return ";".join(visible) + "+PTX" if visible else DEFAULT_ARCHITECTURES
