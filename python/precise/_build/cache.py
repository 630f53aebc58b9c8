"""Finds a binary that matches the running torch, and builds one if there is none.

A binary is `<root>/<key>/<variant>.so`. The key covers all that has to match for it to load at
all, so the match is checked before loading. The variant says which cards it was built for.
"""

import hashlib
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

from . import compiler, cuda, sources

# Where an install that could see torch has put its binary.
BUNDLED = Path(__file__).resolve().parents[1] / "_prebuilt"


def root() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions").absolute() / "precise"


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


def _find(name: str, variants: list[str]) -> Path | None:
    for variant in variants:
        for folder in BUNDLED / name, root() / name:
            if found := sorted(folder.glob(f"{variant}.so")):
                return found[0]
    return None


def obtain(*, may_build: bool = True) -> Path:
    """The best binary for this process. Raises BuildError if there is none to be had."""
    name = key()
    wants_cuda = cuda.why_unwanted() is None
    if wants_cuda and (found := _find(name, _cuda_variants())):
        return found
    try:
        toolkit = cuda.find_toolkit()
    except cuda.NoToolkitError:
        toolkit = None
    # A machine that cannot build CUDA kernels makes do with any that another one has built.
    if (toolkit is None or not may_build) and (found := _find(name, ["cuda*"] * wants_cuda + ["cpu"])):
        return found
    if not may_build:
        raise compiler.BuildError(
            f"no binary matches torch {torch.__version__}, and PRECISE_NO_BUILD=1 forbids building "
            "one. Unset it and run `python -m precise build`."
        )
    library = root() / name / f"{_cuda_variants()[0] if toolkit else 'cpu'}.so"
    try:
        _build(library, toolkit)
    except OSError as error:
        raise compiler.BuildError(
            f"cannot build in {library.parent} ({error}). Set TORCH_EXTENSIONS_DIR to a writable folder."
        ) from error
    return library


def _build(library: Path, toolkit: cuda.Toolkit | None) -> None:
    import filelock

    compiler.check_tools()
    library.parent.mkdir(parents=True, exist_ok=True)
    # The kernel drops this lock when its holder dies, and the library appears by an atomic rename.
    # So a killed build leaves only a work folder behind, which the next one removes.
    lock = filelock.FileLock(library.parent / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _say("waiting for another process to build the extension")
        lock.acquire()
    try:
        if library.exists():
            return
        for abandoned in library.parent.glob("work-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        kernels = f"CPU and CUDA {toolkit.version}" if toolkit else "CPU"
        _say(
            f"building {kernels} kernels for torch {torch.__version__} in {library.parent}. "
            "This takes a few minutes, once."
        )
        with tempfile.TemporaryDirectory(prefix="work-", dir=library.parent) as work:
            built = compiler.compile_extension(Path(work), toolkit, library.with_suffix(".log"))
            os.replace(built, library)
    finally:
        lock.release()


def _say(message: str) -> None:
    print(f"precise: {message}", file=sys.stderr, flush=True)
