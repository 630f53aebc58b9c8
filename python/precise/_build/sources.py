"""The one description of sources and flags, for pip, the first call and CMake alike.

It needs no torch. Run as a script, it writes the translation units to a folder for CMake.
"""

import hashlib
import platform
import sys
from collections.abc import Mapping
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# An installed package holds its sources; in a checkout they lie at the top.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parents[1] / "csrc"

# Without fused multiply-adds, each instruction set, each card and eager PyTorch round alike.
CXX_FLAGS = ["-O3", "-ffp-contract=off", "-fno-semantic-interposition", "-Wall", "-Wextra"]
NVCC_FLAGS = ["-O3", "--fmad=false", "--expt-relaxed-constexpr"]

INSTRUCTION_SETS = (
    ["baseline", "avx2", "avx512"] if platform.machine() == "x86_64" else ["baseline"]
)


def find(*patterns: str) -> list[str]:
    """The sources that match, as `#include` names them."""
    return [path.relative_to(CSRC).as_posix() for p in patterns for path in sorted(CSRC.glob(p))]


def units(*, cuda: bool, python: bool, only_isa: str | None = None) -> dict[str, list[str]]:
    """Each translation unit's file name, and the sources that it includes.

    Parsing torch's headers takes far longer than compiling any one of our files, so files are
    compiled in groups. That makes the build several times shorter.
    """
    host = find("core/*.cpp", "ops/*/*.cpp")
    for_cuda = find("core/cuda.cpp", "ops/*/cuda.cpp")
    found = {"ops.cpp": [name for name in host if name not in for_cuda]}
    # See Note [One source, many instruction sets].
    for isa in [only_isa] if only_isa else INSTRUCTION_SETS:
        found[f"cpu_{isa}.cpp"] = find(
            f"kernel/cpu/isa/{isa}.h", "ops/*/cpu_kernel.h", "kernel/cpu/isa/end.h"
        )
    if cuda:
        found["cuda.cpp"] = for_cuda
        found.update({f"cuda_{Path(name).parent.name}.cu": [name] for name in find("ops/*/*.cu")})
    if python:
        found["python.cpp"] = find("python/*.cpp")
    return found


def write_units(folder: Path, described: Mapping[str, list[str]]) -> list[Path]:
    """Writes translation units, and leaves those alone that are up to date."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, sources in described.items():
        text = "".join(f'#include "{source}"\n' for source in sources)
        if not (folder / name).exists() or (folder / name).read_text() != text:
            (folder / name).write_text(text)
    return [folder / name for name in described]


def digest() -> str:
    """Changes whenever the sources, their grouping or the flags do."""
    state = hashlib.sha256(repr((CXX_FLAGS, NVCC_FLAGS, units(cuda=True, python=True))).encode())
    for name in find("**/*.h", "**/*.cpp", "**/*.cu", "**/*.cuh"):
        state.update(name.encode() + b"\0" + (CSRC / name).read_bytes())
    return state.hexdigest()


if __name__ == "__main__":
    paths = write_units(Path(sys.argv[1]), units(cuda=sys.argv[2] == "cuda", python=False))
    lists = {"UNITS": list(map(str, paths)), "CXX_FLAGS": CXX_FLAGS, "NVCC_FLAGS": NVCC_FLAGS}
    for variable, values in lists.items():
        print(f"set(PRECISE_{variable} [[{';'.join(values)}]])")
