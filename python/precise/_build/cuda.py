"""Finds the CUDA toolkit and decides which cards to compile for, without initialising CUDA."""

import glob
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

_DRIVER_FILES = "/proc/driver/nvidia/gpus/*/information"
_USUAL_FOLDERS = ["/usr/local/cuda/bin"]

# A card that is newer than torch gets code for the newest that torch knows.
_LIST_CARDS = r"""
import re, torch
known = max(divmod(int(re.search(r"\d+", name)[0]), 10) for name in torch.cuda.get_arch_list())
for i in range(torch.cuda.device_count()):
    print("%d.%d" % min(known, torch.cuda.get_device_capability(i)))
"""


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


def _run(*command: str | Path, environment: dict[str, str] | None = None) -> str:
    """All that a command prints, or why it could not start."""
    try:
        return subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        ).stdout
    except OSError as error:
        return str(error)


def find_toolkit() -> Toolkit:
    """The first toolkit that suits torch: under CUDA_HOME, on PATH, or in the usual place."""
    if reason := why_unwanted():
        raise NoToolkitError(reason)
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [f"{home}/bin" for home in homes if home] + os.get_exec_path() + _USUAL_FOLDERS
    refusals = []
    for nvcc in filter(None, dict.fromkeys(shutil.which("nvcc", path=f) for f in folders)):
        try:
            return _toolkit_of(nvcc)
        except NoToolkitError as refusal:
            refusals.append(str(refusal))
    raise NoToolkitError(
        refusals[0] if refusals else "nvcc was not found; put it on PATH, or set CUDA_HOME"
    )


def _toolkit_of(nvcc: str) -> Toolkit:
    # It may be a wrapper outside its toolkit, so ask it rather than look around it.
    plan = _run(nvcc, "--dryrun", "-c", "probe.cu")
    here = re.search(r"^#\$ _HERE_=(.*)$", plan, re.MULTILINE)
    version = re.search(r"__CUDACC_VER_MAJOR__=(\d+) -D__CUDACC_VER_MINOR__=(\d+)", plan)
    if here is None or version is None:
        raise NoToolkitError(f"`{nvcc} --dryrun` did not name a toolkit: {plan.strip()[-200:]}")
    if version[1] != str(torch.version.cuda).partition(".")[0]:
        raise NoToolkitError(
            f"{nvcc} is CUDA {version[1]}.{version[2]}, but torch was built with CUDA "
            f"{torch.version.cuda}; set CUDA_HOME to a toolkit of the same major version"
        )
    # Called through a symbolic link, nvcc names the link's folder.
    return Toolkit(Path(here[1], "nvcc").resolve().parents[1], f"{version[1]}.{version[2]}")


def gpu_models() -> list[str]:
    """The kinds of card in this machine. Asking CUDA instead would make a later fork unsafe.

    WSL and some containers have cards, but not these files.
    """
    try:
        texts = [Path(file).read_text(errors="replace") for file in glob.glob(_DRIVER_FILES)]
    except OSError:
        return []
    return sorted({text.partition("\n")[0].removeprefix("Model:").strip() for text in texts})


def has_gpu() -> bool:
    return bool(gpu_models()) or os.path.exists("/dev/nvidiactl")


def requested_architectures() -> str:
    names = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    return "" if names == ["native"] else ";".join(names)


def _cards() -> list[str]:
    # The binary is stored for all cards of this machine, whichever this process may use.
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    output = _run(sys.executable, "-c", _LIST_CARDS, environment=environment)
    return re.findall(r"^\d+\.\d$", output, re.MULTILINE)


def architectures(toolkit: Toolkit) -> str:
    """TORCH_CUDA_ARCH_LIST, else this machine's cards', else the default list."""
    if requested := requested_architectures():
        return requested
    if not (cards := _cards()):
        return DEFAULT_ARCHITECTURES
    if not gpu_models():
        # The cache cannot tell this machine from one without cards, and will share the binary.
        cards += DEFAULT_ARCHITECTURES.removesuffix("+PTX").split(";")
    # A card that nvcc does not know gets code for the nearest older one.
    listed = _run(toolkit.home / "bin/nvcc", "--list-gpu-code")
    known = [int(number) / 10 for number in re.findall(r"^sm_(\d+)$", listed, re.MULTILINE)]
    chosen = {max((k for k in known if k <= card), default=card) for card in map(float, cards)}
    return ";".join(map(str, sorted(chosen))) + "+PTX"
