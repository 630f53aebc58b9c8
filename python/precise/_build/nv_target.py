"""Stands in for `<nv/target>`, which CUDA's 16-bit headers include.

It belongs to CCCL, which PyPI's `cuda-toolkit[nvcc]` leaves out. Those headers use it only to
choose between two blocks of code by architecture, and the kernels need nothing else of CCCL.
"""

from pathlib import Path

from .toolkit import Toolkit

_CHOOSING = """
#define NV_IF_ELSE_TARGET(condition, yes, no) condition(yes, no)
#define NV_IF_TARGET(condition, yes, ...) condition(yes, __VA_ARGS__)
#define PRECISE_FIRST(yes, no) { yes }
#define PRECISE_SECOND(yes, no) { no }
"""


def _condition(name: str, test: str) -> str:
    return (
        f"#if {test}\n#define {name} PRECISE_FIRST\n#else\n#define {name} PRECISE_SECOND\n#endif\n"
    )


def write_if_missing(toolkit: Toolkit, folder: Path) -> None:
    """Puts the header into `folder`, unless the toolkit has the real one."""
    # A toolkit that names no folders has its headers among the system's.
    if not toolkit.includes or any((f / "nv/target").exists() for f in toolkit.includes):
        return
    on_device = "defined(__CUDA_ARCH__)"
    tests = {"NV_IS_DEVICE": on_device, "NV_IS_HOST": f"!{on_device}"}
    for number in range(50, 130):
        tests[f"NV_PROVIDES_SM_{number}"] = f"{on_device} && __CUDA_ARCH__ >= {number}0"
    conditions = "".join(_condition(name, test) for name, test in tests.items())
    (folder / "nv").mkdir(parents=True)
    (folder / "nv/target").write_text(f"#pragma once\n{_CHOOSING}{conditions}")
