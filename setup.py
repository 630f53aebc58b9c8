"""Packages the C++ sources, and a binary too if the build can see the user's torch."""

import importlib
import importlib.util
import os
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
    cache = importlib.import_module("precise_build.cache")
    try:
        return cache.obtain()
    except cache.compiler.BuildError as error:
        sys.exit(f"precise: {error} PRECISE_NO_BUILD=1 installs without building.")


class BuildPy(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "precise")
        shutil.rmtree(package, ignore_errors=True)  # or an earlier build's files would be shipped
        super().run()
        if self.editable_mode:  # the first import builds from the checkout, and follows its edits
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
)
