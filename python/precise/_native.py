"""Loads the extension, which registers `torch.ops.precise`."""

import importlib.util
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from . import _ops
from ._build import cache, compiler, cuda


def _import(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(compiler.MODULE_NAME, library)
    assert spec is not None
    assert spec.loader is not None
    try:
        extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(extension)
    except ImportError as cause:
        raise compiler.BuildError(
            f"cannot load {library} ({cause}). Delete that file to have it built again."
        ) from cause
    return extension


def _load() -> ModuleType:
    may_build = os.environ.get("PRECISE_NO_BUILD") != "1"
    library = cache.obtain(may_build=may_build)
    try:
        return _import(library)
    except compiler.BuildError:
        # A wheel's binary can match torch and still need a newer C library than this machine's.
        if not library.is_relative_to(cache.BUNDLED):
            raise
    return _import(cache.obtain(may_build=may_build, may_be_bundled=False))


def _unavailable(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(failure)


def is_loaded() -> bool:
    return module is not None


def why_no_cuda() -> str | None:
    if module is not None and module.cuda_architectures:
        return None
    try:
        cuda.find_toolkit()
    except cuda.NoToolkitError as reason:
        return str(reason)
    return "they have not been built; run `python -m precise build`"


module: ModuleType | None = None
failure: str | None = None

try:
    module = _load()
except compiler.BuildError as error:
    # The pure-Python tools still work. The ops give this cause, not "operator does not exist".
    failure = f"precise's ops are unavailable: {error}"
    warnings.warn(failure, RuntimeWarning, stacklevel=1)
    for name in _ops.OPS:
        setattr(torch.ops.precise, name, _unavailable)
else:
    _ops.register_rules()
    if cuda.why_unwanted() is None and cuda.has_gpu() and (reason := why_no_cuda()):
        warnings.warn(
            f"precise has no CUDA kernels ({reason}), so CUDA tensors take a slow path.",
            RuntimeWarning,
            stacklevel=1,
        )
