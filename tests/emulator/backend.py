"""Sends CPU tensors through the real CUDA launchers, plans and kernels, compiled for the host."""

import functools
import re
import subprocess
import warnings
from pathlib import Path

import torch
from torch.utils import cpp_extension

from precise import _native
from precise._build import sources

HERE = Path(__file__).parent
OPS = ["cast", *(op + end for op in ("srelu", "rotary", "linear") for end in ("", "_backward"))]
ORDERS = ["forward", "reverse", "shuffled"]  # as in emulator::Order


def build():
    """A library that registers the emulated kernels under the CUDA dispatch key."""
    folder = HERE.parents[1] / "build" / f"emulator-torch-{torch.__version__}"
    units = {"launchers.cpp": sources.find("cuda/*.cpp"), "kernels.cpp": sources.find("cuda/*.cu")}
    files = [*sources.write_units(folder, units), HERE / "emulator.cpp", HERE / "module.cpp"]
    return cpp_extension.load(
        "precise_emulated",
        [str(file) for file in files],
        # Hidden, because a CUDA build of the extension has functions of the same names.
        extra_cflags=[
            *sources.CXX_FLAGS,
            "-O2",
            "-fvisibility=hidden",
            "-Wno-unknown-pragmas",
            "-Werror",
        ],
        extra_ldflags=[_native.module.__file__],
        extra_include_paths=[str(HERE / "include"), str(sources.CSRC)],
        build_directory=str(folder),
    )


def bits(result):
    tensors = result if isinstance(result, tuple) else [result]
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    return [t.view(integers[t.itemsize]) for t in tensors if t is not None]


class Emulator:
    def __enter__(self):
        self.library = torch.library.Library("precise", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self.module = build()
            for name in OPS:
                op = getattr(torch.ops.precise, name).default
                self.library.impl(name, functools.partial(self.run, op), "CPU")
        # This makes torch fill each new tensor with NaN, outputs and scratch included.
        torch.use_deterministic_algorithms(True)
        return self

    def __exit__(self, *exception):
        torch.use_deterministic_algorithms(False)
        del self.library

    def run(self, op, *args, **kwargs):
        results = []
        for order in range(len(ORDERS)):
            self.module.set_order(order)
            results.append(
                op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
            )
            if not all(map(torch.equal, bits(results[0]), bits(results[-1]))):
                raise AssertionError(f"{op} gives other bits in {ORDERS[order]} order")
        return results[0]

    def kernels(self):
        """Every kernel in the library, by name, and for each of its runs whether it went wide."""
        symbols = subprocess.check_output(["nm", "--demangle", self.module.__file__], text=True)
        namespace = re.escape("precise::cuda::(anonymous namespace)::")
        pattern = rf"^(\w+) t (?:void )?{namespace}(\w+_kernel(?:<.*>)?)\([^()]*\)$"
        launches = self.module.launches()
        return {
            name: {wide for kernel, wide in launches if kernel == int(address, 16)}
            for address, name in re.findall(pattern, symbols, re.MULTILINE)
        }
