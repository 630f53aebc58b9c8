"""A user's machine in a temporary folder: a copy of the package, an empty cache and a compiler.

Their paths have characters that a shell or ninja would take for more than they are.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import precise
from precise import _native
from precise._build import cache, host, sources

# Compiles nothing, and "links" by copying the library that this test run has loaded.
COMPILER = """#!/bin/sh
for word; do [ "$previous" = -o ] && output=$word; previous=$word; done
[ -n "$output" ] || exit 0
case $output in *.so) ;; *) echo "$output" >> "{root}/compiled"; : > "$output"; exit 0;; esac
echo link >> "{root}/links"
echo half > "$output"
while [ -e "{root}/hold" ]; do sleep 0.05; done
[ ! -e "{root}/hook" ] || . "{root}/hook"
cp "{library}" "$output"
"""

USE_AN_OP = """
import torch, precise
assert precise.srelu(torch.tensor([3.0]), -1, 1, 0.5, 0.5).item() == 2
"""


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, "the process hangs"
        assert process.poll() is None, "the process ended too soon"
        time.sleep(0.05)


class Machine:
    def __init__(self, root):
        assert _native.module is not None, _native.failure
        self.root = root
        self.library = Path(_native.module.__file__)
        self.package = root / "my $site/precise"
        ignore = shutil.ignore_patterns("csrc", "_prebuilt")
        shutil.copytree(Path(precise.__file__).parent, self.package, ignore=ignore)
        shutil.copytree(sources.CSRC, self.package / "csrc")
        self.prebuilt = self.package / "_prebuilt" / cache.key()
        self.portable_cache = root / "a $cache/precise" / cache.key()
        self.cache = self.portable_cache / (host.instruction_set() or "")  # a first call's
        compiler = root / "stand-in g++"
        compiler.write_text(COMPILER.format(root=root, library=self.library))
        compiler.chmod(0o755)
        self.environment = {
            **os.environ,
            "CCACHE_DISABLE": "1",
            "CXX": str(compiler),
            "PRECISE_NO_BUILD": "0",
            "PRECISE_NO_CUDA": "1",
            "PYTHONPATH": str(self.package.parent),
            "TORCH_EXTENSIONS_DIR": str(root / "a $cache"),
            "TORCH_CUDA_ARCH_LIST": "",
        }

    @property
    def links(self):
        """How many builds have come as far as linking."""
        file = self.root / "links"
        return len(file.read_text().split()) if file.exists() else 0

    @property
    def compiled(self):
        """The objects that the C++ compiler has made."""
        file = self.root / "compiled"
        return file.read_text().split() if file.exists() else []

    def hold_the_linker(self):
        (self.root / "hold").touch()

    def release_the_linker(self):
        (self.root / "hold").unlink(missing_ok=True)

    def have_the_linker_run(self, shell_commands):
        (self.root / "hook").write_text(shell_commands)

    def put_library(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        return shutil.copy(self.library, folder / "cpu.so")

    def start(self, code, **options):
        command = [sys.executable, "-c", code]
        return subprocess.Popen(command, env=self.environment, cwd=self.root, **options)

    def run(self, *arguments, **environment):
        return subprocess.run(
            [sys.executable, *arguments],
            env=self.environment | environment,
            cwd=self.root,
            capture_output=True,
            text=True,
        )

    def check(self, code, **environment):
        result = self.run("-c", code, **environment)
        assert result.returncode == 0, result.stderr
        return result
