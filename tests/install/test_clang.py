"""The rest of the suite builds with one compiler, which is usually GCC."""

import shutil
import subprocess

import pytest
from torch.utils import cpp_extension

from precise._build import sources


@pytest.mark.install
@pytest.mark.skipif(not shutil.which("clang++"), reason="no clang++")
@pytest.mark.parametrize("isa", sources.INSTRUCTION_SETS)
def test_clang_accepts_the_cpu_kernels(tmp_path, isa):
    name = f"cpu_{isa}.cpp"
    (unit,) = sources.write_units(tmp_path, {name: sources.units(cuda=False, python=False)[name]})
    flags = ["-fsyntax-only", "-std=c++20", "-Werror", *sources.CXX_FLAGS, f"-I{sources.CSRC}"]
    flags += [f"-isystem{folder}" for folder in cpp_extension.include_paths()]
    result = subprocess.run(["clang++", *flags, unit], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
