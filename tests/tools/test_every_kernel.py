"""The script that compute-sanitizer watches in `make gpu-check`."""

import subprocess
import sys

import pytest

from tools import every_kernel, gpu_check


def test_the_sanitizers_script_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["every_kernel.py", "--device", "cpu"])
    every_kernel.main()
    assert capsys.readouterr().out.count("done") == 3


@pytest.mark.emulator
def test_the_sanitizers_script_reaches_every_kernel():
    """In a process of its own, since the emulator counts every launch that a process has made."""
    code = """
import sys
sys.path.append("tests")
from emulator.backend import Emulator
from tools import every_kernel
with Emulator() as emulator:
    every_kernel.main()
    kernels = emulator.kernels()
assert kernels
assert not (missed := [name for name, launches in kernels.items() if not launches]), missed
"""
    subprocess.run([sys.executable, "-c", code, "--device", "cpu"], cwd=gpu_check.ROOT, check=True)
