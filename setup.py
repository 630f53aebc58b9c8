"""Packages the C++ sources, and a binary too if the build can see the user's torch."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

# An isolated build has no torch, by design: see pyproject.toml.
SEES_TORCH = importlib.util.find_spec("torch") is not None
WITH_BINARY = SEES_TORCH and os.environ.get("PRECISE_NO_BUILD") != "1"


def build_binary() -> Path:
    """Runs the package's own build, without importing the rest of the package."""
    spec = importlib.util.spec_from_file_location(
        "precise_build", "python/precise/_build/__init__.py"
    )
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    choice = importlib.import_module("precise_build.choice")
    # The binary may be for other machines, so it has CUDA kernels whenever nvcc can make them.
    best = choice.choose(with_cuda=True, retry=True, portable=True)
    try:
        library = choice.cache.build(best.better) if best.better else choice.obtain(best).library
    except choice.BuildError as error:
        sys.exit(
            f"precise: {error} PRECISE_NO_BUILD=1 installs without building, and PRECISE_NO_CUDA=1 "
            "without the CUDA kernels."
        )
    if best.obstacle:
        print(f"precise lacks CUDA kernels: {best.obstacle}", file=sys.stderr)
    return library


def wheel_options() -> dict[str, str]:
    """A wheel with a binary names its torch, so that those for several can lie side by side."""
    if not WITH_BINARY:
        return {}
    # A wheel's build tag has to start with a digit.
    return {"build_number": "0torch" + re.sub(r"[^\w.]", ".", importlib.metadata.version("torch"))}


class BuildPy(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "precise")
        shutil.rmtree(package, ignore_errors=True)  # or an earlier build's files would be shipped
        super().run()
        if self.editable_mode:  # the first use builds from the checkout, and follows its edits
            return
        shutil.copytree("csrc", package / "csrc")
        if WITH_BINARY:
            library = build_binary()
            folder = package / "_prebuilt" / library.parent.name
            folder.mkdir(parents=True)
            shutil.copy(library, folder)


class MaybeBinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return WITH_BINARY


setup(
    packages=find_packages("python"),
    package_dir={"": "python"},
    package_data={"precise": ["py.typed"]},
    cmdclass={"build_py": BuildPy},
    distclass=MaybeBinaryDistribution,
    options={"bdist_wheel": wheel_options()},
)
