"""Kernels and formulas include nothing of torch's runtime."""

import re

import pytest

from precise._build.sources import CSRC

PATTERNS = [
    "kernel/**/*.*",
    *(f"ops/*/{p}" for p in ["formula.h", "args.h", "cpu*.h", "cuda*.h", "*.cu"]),
]
KERNELS = {file.relative_to(CSRC).as_posix() for p in PATTERNS for file in CSRC.glob(p)}

ALLOWED = re.compile(
    r"""<(
        \w+                                  # the standard library
        | (immintrin|arm_neon|cuda_\w+)\.h   # intrinsics
        | torch/headeronly/.*
        | c10/util/FunctionRef\.h            # header-only too
    )>""",
    re.VERBOSE,
)


def forbidden(text):
    """Each kernel may include only other kernels, so the rule also holds for what those include."""
    includes = re.findall(r"^\s*#\s*include\s*(\S+)", text, re.MULTILINE)
    return [name for name in includes if name.strip('"') not in KERNELS and not ALLOWED.match(name)]


def test_no_kernel_includes_torchs_runtime():
    assert {"kernel/dtype.h", "ops/srelu/formula.h", "ops/srelu/cuda.cu"} <= KERNELS
    found = {name: forbidden((CSRC / name).read_text()) for name in KERNELS}
    assert {name: includes for name, includes in found.items() if includes} == {}


@pytest.mark.parametrize(
    "name",
    [
        "<ATen/core/Tensor.h>",
        "<c10/cuda/CUDAStream.h>",
        "<torch/library.h>",
        '"core/checks.h"',
        '"ops/srelu/schema.h"',
        "SOME_MACRO",
    ],
)
def test_what_would_be_noticed(name):
    assert forbidden(f'#include <cmath>\n#include "kernel/dtype.h"\n#  include {name}') == [name]
