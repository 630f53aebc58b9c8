"""Which binary is chosen, and when one is built, on a stand-in source tree and build."""

import sysconfig
from pathlib import Path

import pytest
import torch

from precise._build import cache, compiler, cuda, sources
from precise._build.compiler import BuildError

TOOLKIT = cuda.Toolkit(Path("/toolkit"), "13.0")


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """The toolkit of each build so far. torch is a CPU build, until a test says otherwise."""
    (tmp_path / "csrc/ops").mkdir(parents=True)
    (tmp_path / "csrc/ops/op.cpp").write_text("int one = 1;")
    monkeypatch.setattr(sources, "CSRC", tmp_path / "csrc")
    monkeypatch.setattr(cache, "BUNDLED", tmp_path / "bundled")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    for name in "PRECISE_NO_CUDA", "TORCH_CUDA_ARCH_LIST":
        monkeypatch.delenv(name, raising=False)
    toolkits = []

    def compile_extension(folder, toolkit, log):
        toolkits.append(toolkit)
        (folder / "built.so").touch()
        return folder / "built.so"

    monkeypatch.setattr(compiler, "compile_extension", compile_extension)
    return toolkits


@pytest.fixture
def move_to(monkeypatch):
    """Goes to a machine with a CUDA build of torch, that shares the cache with the others."""

    def move(*, cards=(), nvcc=True):
        def find_toolkit():
            if not nvcc or cuda.why_unwanted():
                raise cuda.NoToolkitError
            return TOOLKIT

        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(cuda, "gpu_models", lambda: list(cards))
        monkeypatch.setattr(cuda, "find_toolkit", find_toolkit)

    return move


CHANGES = {
    "torch release": lambda patch: patch.setattr(torch, "__version__", "2.99.0"),
    "torch commit": lambda patch: patch.setattr(torch.version, "git_version", "other"),
    "CUDA version": lambda patch: patch.setattr(torch.version, "cuda", "1.0"),
    "C++ ABI": lambda patch: patch.setattr(torch, "compiled_with_cxx11_abi", lambda: False),
    "Python": lambda patch: patch.setitem(sysconfig.get_config_vars(), "EXT_SUFFIX", ".other.so"),
    "C++ flags": lambda patch: patch.setattr(sources, "CXX_FLAGS", ["-O0"]),
    "nvcc flags": lambda patch: patch.setattr(sources, "NVCC_FLAGS", ["-O0"]),
    "edited source": lambda _: (sources.CSRC / "ops/op.cpp").write_text("int one = 2;"),
    "new header": lambda _: (sources.CSRC / "ops/op.h").touch(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_binary_is_reused_until_something_changes(builds, monkeypatch, change):
    first = cache.obtain()
    assert cache.obtain() == first
    assert len(builds) == 1
    change(monkeypatch)
    with pytest.raises(BuildError, match="no binary matches"):
        cache.obtain(may_build=False)
    assert cache.obtain() != first
    assert len(builds) == 2


def test_a_matching_bundled_binary_needs_no_build(builds):
    bundled = cache.BUNDLED / cache.key() / "cpu.so"
    bundled.parent.mkdir(parents=True)
    bundled.touch()
    assert cache.obtain() == bundled
    assert builds == []


def test_sources_edited_during_a_build_leave_no_binary(monkeypatch):
    def compile_and_edit(*arguments, compile_extension=compiler.compile_extension):
        CHANGES["edited source"](monkeypatch)
        return compile_extension(*arguments)

    monkeypatch.setattr(compiler, "compile_extension", compile_and_edit)
    with pytest.raises(BuildError, match="sources changed"):
        cache.obtain()
    assert not list(cache.root().rglob("*.so"))


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file, since root could write to any folder")
    with pytest.raises(BuildError, match="Set TORCH_EXTENSIONS_DIR to a writable folder"):
        cache.obtain()


@pytest.mark.parametrize("version", ["2.10.0+cu128", "2.9.1", "1.13.1"])
def test_an_old_torch_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(BuildError, match=r"too old\. Install 2\.11 or later"):
        cache.obtain()


def test_a_vendors_prerelease_is_accepted(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0a0+git1234")
    assert cache.obtain().exists()


def test_missing_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "/bin/sh with arguments")
    compiler.check_tools()
    monkeypatch.setattr(sysconfig, "get_path", lambda *_, **__: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="pip install ninja"):
        cache.obtain()
    (tmp_path / "ninja").touch(mode=0o755)
    with pytest.raises(BuildError, match=r"Python\.h is not in"):
        cache.obtain()
    monkeypatch.setenv("CXX", "")
    with pytest.raises(BuildError, match=r"C\+\+ compiler `` was not found"):
        cache.obtain()


def test_cuda_kernels_are_built_once_nvcc_appears(builds, move_to):
    move_to(nvcc=False)
    assert cache.obtain().name == "cpu.so"
    move_to(nvcc=True)
    assert cache.obtain(may_build=False).name == "cpu.so"
    assert cache.obtain().name == "cuda.so"
    assert builds == [None, TOOLKIT]


def test_each_kind_of_card_gets_its_own_binary(builds, move_to):
    found = []
    for card in "A100", "H100", "A100":
        move_to(cards=[card])
        found.append(cache.obtain())
    assert found[0] == found[2] != found[1]
    assert len(builds) == 2


def test_a_binary_built_without_a_card_serves_any(builds, move_to):
    move_to()
    on_the_login_node = cache.obtain()
    move_to(cards=["H100"])
    assert cache.obtain() == on_the_login_node


def test_the_requested_architectures_choose_the_binary(move_to, monkeypatch):
    move_to()
    found = []
    for request in "", "8.0;9.0", "8.0 9.0", "9.0":
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", request)
        found.append(cache.obtain())
    assert found[1] == found[2]
    assert len(set(found)) == 3


def test_a_machine_without_nvcc_uses_what_another_has_built(move_to, monkeypatch):
    move_to()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    in_the_image = cache.obtain()
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    move_to(cards=["H100"], nvcc=False)
    assert cache.obtain() == in_the_image
    monkeypatch.setenv("PRECISE_NO_CUDA", "1")
    assert cache.obtain().name == "cpu.so"


def test_a_failed_cuda_build_falls_back_aloud_on_an_earlier_binary(move_to, monkeypatch):
    move_to(nvcc=False)
    earlier = cache.obtain()
    move_to(nvcc=True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(RuntimeWarning, match="cpu.so, since the C.. compiler"):
        assert cache.obtain() == earlier
