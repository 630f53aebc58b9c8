"""`python -m precise`: what was built, what is in use, and why anything is missing."""

import argparse
import platform
import sys

import torch

from . import _native
from ._build import sources


def describe() -> dict[str, str]:
    facts = {
        "python": f"{platform.python_version()} on {platform.machine()}",
        "torch": f"{torch.__version__}, {torch.get_num_threads()} threads",
    }
    if (module := _native.module) is not None:
        facts["extension"] = f"{module.__file__}, built for torch {module.torch_version}"
        facts["CPU kernels"] = (
            f"{module.instruction_set} in use; built: {', '.join(sources.INSTRUCTION_SETS)}"
        )
    reason = _native.why_no_cuda()
    facts["CUDA kernels"] = (
        f"built for {module.cuda_architectures}" if module and not reason else f"none: {reason}"
    )
    cards = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    facts["GPUs"] = ", ".join(cards) or "none visible"
    return facts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m precise", description=__doc__)
    parser.add_argument(
        "command", nargs="?", choices=["build"], help="build ahead of time and print only the path"
    )
    parser.add_argument(
        "--require-cuda", action="store_true", help="fail unless the CUDA kernels are built"
    )
    options = parser.parse_args()
    # Importing the package has already built whatever was missing.
    if options.command is None:
        for name, fact in describe().items():
            print(f"{name + ':':14}{fact}")
    elif _native.module is not None:
        print(_native.module.__file__)
    if _native.failure:
        sys.exit(_native.failure)
    if options.require_cuda and (reason := _native.why_no_cuda()):
        sys.exit(f"precise has no CUDA kernels: {reason}")


if __name__ == "__main__":
    main()
