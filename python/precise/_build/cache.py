"""Finds a binary that matches the running torch, and builds one if there is none.

A binary is `<root>/<key>/<variant>.so`. The key covers all that has to match for it to load at
all, so the match is checked before loading. The variant says which cards it was built for.
"""

import glob
import hashlib
import os
import shutil
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from . import compiler, cuda, sources

# Where an install that could see torch has put its binary.
BUNDLED = Path(__file__).resolve().parents[1] / "_prebuilt"


def root() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    extensions = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions")
    return extensions.absolute() / "precise"


def _short_hash(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def key() -> str:
    abi = torch.version.git_version, torch.version.cuda, torch.compiled_with_cxx11_abi()
    facts = _short_hash(abi, sysconfig.get_config_var("EXT_SUFFIX"), sources.digest())
    return f"torch-{torch.__version__}-{facts}"


def _cuda_variants() -> list[str]:
    """The variants that suit this machine, starting with the one that would be built here."""
    if requested := cuda.requested_architectures():
        return [f"cuda-{_short_hash(requested)}"]
    models = cuda.gpu_models()
    return [f"cuda-{_short_hash(models)}", "cuda"] if models else ["cuda"]


def _find(folders: Sequence[Path], variants: Sequence[str]) -> Path | None:
    for variant in variants:
        for folder in folders:
            # Unlike Path.glob, this takes a folder that cannot be read for an empty one.
            if found := glob.glob(f"{variant}.so", root_dir=folder):
                return folder / min(found)
    return None


def obtain(*, may_build: bool = True, may_be_bundled: bool = True) -> Path:
    """The best binary for this process. Raises BuildError if there is none to be had."""
    name = key()
    folders = [BUNDLED / name] * may_be_bundled + [root() / name]
    wants_cuda = cuda.why_unwanted() is None
    if wants_cuda and (found := _find(folders, _cuda_variants())):
        return found
    try:
        toolkit = cuda.find_toolkit()
    except cuda.NoToolkitError:
        toolkit = None
    # A machine that cannot build CUDA kernels makes do with any that another one has built.
    second_best = _find(folders, ["cuda", "cuda-*"] * wants_cuda + ["cpu"])
    if second_best and not (toolkit and may_build):
        return second_best
    if not may_build:
        raise compiler.BuildError(
            f"no binary matches torch {torch.__version__}, and PRECISE_NO_BUILD=1 forbids building "
            "one. Unset it and run `python -m precise build`."
        )
    library = root() / name / f"{_cuda_variants()[0] if toolkit else 'cpu'}.so"
    try:
        _build_once(library, toolkit)
    except compiler.BuildError as error:
        if second_best is None:
            raise
        warnings.warn(f"precise uses {second_best}, since {error}", RuntimeWarning, stacklevel=1)
        return second_best
    return library


def _build_once(library: Path, toolkit: cuda.Toolkit | None) -> None:
    """Of all the processes that call this together, one builds and the others share its outcome.

    The kernel drops the lock when its holder dies, and the library appears by an atomic rename. So
    a killed build leaves only a work folder behind, which the next one removes.
    """
    import filelock

    compiler.check_tools()
    failure = library.with_suffix(".failed")
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(library.parent / "lock")
        try:
            held, waited = lock.acquire(blocking=False), False
        except filelock.Timeout:
            _say("waiting for another process to build the extension")
            held, waited = lock.acquire(), True
        with held:
            if library.exists():
                return
            if waited and failure.exists():
                raise compiler.BuildError(failure.read_text(errors="replace"))
            try:
                _build(library, toolkit)
            except compiler.BuildError as error:
                failure.write_text(str(error), errors="replace")
                raise
    except (OSError, NotImplementedError) as error:  # the latter, from a file system without locks
        raise compiler.BuildError(
            f"cannot build in {library.parent} ({error}). Set TORCH_EXTENSIONS_DIR to a writable "
            "folder."
        ) from error


def _build(library: Path, toolkit: cuda.Toolkit | None) -> None:
    folder = library.parent
    for failure in folder.glob("*.failed"):
        failure.unlink()
    for abandoned in folder.glob("work-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    kernels = f"CPU and CUDA {toolkit.version}" if toolkit else "CPU"
    _say(
        f"building {kernels} kernels for torch {torch.__version__} in {folder}. "
        "This takes a few minutes, once."
    )
    work = Path(tempfile.mkdtemp(prefix="work-", dir=folder))
    try:
        built = compiler.compile_extension(work, toolkit, library.with_suffix(".log"))
        if key() != folder.name:
            raise compiler.BuildError("the sources changed during the build. Import again.")
        with built.open("rb") as file:  # or a power cut could leave the name without the bytes
            os.fsync(file.fileno())
        os.replace(built, library)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _say(message: str) -> None:
    print(f"precise: {message}", file=sys.stderr, flush=True)
