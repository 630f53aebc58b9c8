"""Packages the C++ sources, and a binary too if the build can see the user's torch."""

import importlib
import importlib.util
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

# An isolated build has no torch, by design: see pyproject.toml.
SEES_TORCH = importlib.util.find_spec("torch") is not None


def build_binary() -> Path:
    """Runs the package's own build, without importing the rest of the package."""
    spec = importlib.util.spec_from_file_location(
        "precise_build", "python/precise/_build/__init__.py"
    )
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module("precise_build.cache").obtain()


class BuildPy(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # the first import builds from the checkout, and follows its edits
            return
        package = Path(self.build_lib, "precise")
        for stale in "csrc", "_prebuilt":
            shutil.rmtree(package / stale, ignore_errors=True)
        shutil.copytree("csrc", package / "csrc")
        if SEES_TORCH:
            library = build_binary()
            folder = package / "_prebuilt" / library.parent.name
            folder.mkdir(parents=True)
            shutil.copy(library, folder)


class MaybeBinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return SEES_TORCH


setup(
    packages=find_packages("python"),
    package_dir={"": "python"},
    package_data={"precise": ["py.typed"]},
    cmdclass={"build_py": BuildPy},
    distclass=MaybeBinaryDistribution,
)
