"""Finding the CUDA toolkit and choosing architectures, with stand-ins for nvcc and the cards."""

import re
import shutil
import subprocess

import pytest
import torch

from precise._build import compiler, cuda

NVCC = """#!/bin/sh
if [ "$1" = --list-gpu-code ]; then printf 'sm_%s\\n' 75 80 86 90 100; exit; fi
echo "#$ _HERE_=${0%/*}" >&2
echo '#$ gcc -D__CUDACC_VER_MAJOR__=MAJOR. -D__CUDACC_VER_MINOR__=2' >&2
"""
REAL_NVCC = shutil.which("nvcc")


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def toolkit_in(home, major=13):
    script(home / "bin/nvcc", NVCC.replace("MAJOR.", str(major)))
    return cuda.Toolkit(home.resolve(), f"{major}.2")


@pytest.fixture(autouse=True)
def on_path(tmp_path, monkeypatch):
    """The one folder on PATH, on a machine whose torch is built for CUDA 13."""
    for name in "CUDA_HOME", "CUDA_PATH", "PRECISE_NO_CUDA", "TORCH_CUDA_ARCH_LIST":
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "path").mkdir()
    monkeypatch.setattr(cuda.os, "get_exec_path", lambda env=None: [str(tmp_path / "path")])
    monkeypatch.setattr(cuda, "_USUAL_FOLDERS", [str(tmp_path / "usual/bin")])
    monkeypatch.setattr(cuda, "_DRIVER_FILES", str(tmp_path / "gpus/*"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return tmp_path / "path"


def test_through_a_wrapper(tmp_path, on_path):
    toolkit = toolkit_in(tmp_path / "far away")
    script(on_path / "nvcc", f'#!/bin/sh\nexec "{toolkit.home}/bin/nvcc" "$@"')
    assert cuda.find_toolkit() == toolkit


def test_through_a_symbolic_link(tmp_path, on_path):
    toolkit = toolkit_in(tmp_path / "toolkit")
    (on_path / "nvcc").symlink_to(toolkit.home / "bin/nvcc")
    assert cuda.find_toolkit() == toolkit


@pytest.mark.skipif(REAL_NVCC is None, reason="no nvcc")
def test_the_real_nvcc_answers_as_the_stand_in_does(on_path, monkeypatch):
    banner = subprocess.check_output([REAL_NVCC, "--version"], text=True)
    monkeypatch.setattr(torch.version, "cuda", re.search(r"release (\d+\.\d+)", banner)[1])
    script(on_path / "nvcc", f'#!/bin/sh\nexec "{REAL_NVCC}" "$@"')
    toolkit = cuda.find_toolkit()
    assert toolkit.version == torch.version.cuda
    assert (toolkit.home / "bin/nvcc.profile").exists()
    monkeypatch.setattr(cuda, "_cards", lambda: ["8.5"])  # there is no such card
    monkeypatch.setattr(cuda, "gpu_models", lambda: ["a card"])
    assert cuda.architectures(toolkit) == "8.0+PTX"


def test_cuda_home_comes_first(tmp_path, monkeypatch):
    usual, chosen = toolkit_in(tmp_path / "usual"), toolkit_in(tmp_path / "chosen")
    assert cuda.find_toolkit() == usual
    monkeypatch.setenv("CUDA_HOME", str(chosen.home))
    assert cuda.find_toolkit() == chosen


def test_another_major_version_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(toolkit_in(tmp_path / "old", major=12).home))
    with pytest.raises(cuda.NoToolkitError, match=r"is CUDA 12\.2, but torch .* CUDA 13\.0"):
        cuda.find_toolkit()
    usual = toolkit_in(tmp_path / "usual")
    assert cuda.find_toolkit() == usual


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "nvcc was not found; put it on PATH"),
        (
            "#!/bin/sh\necho no host compiler >&2; exit 1",
            "did not name a toolkit: no host compiler",
        ),
        ("#!/no/such/shell", "did not name a toolkit: .*No such file"),
    ],
)
def test_a_missing_or_broken_nvcc(on_path, text, reason):
    if text:
        script(on_path / "nvcc", text)
    with pytest.raises(cuda.NoToolkitError, match=reason):
        cuda.find_toolkit()


def test_when_cuda_is_not_wanted(tmp_path, monkeypatch):
    toolkit_in(tmp_path / "usual")
    monkeypatch.setenv("PRECISE_NO_CUDA", "1")
    with pytest.raises(cuda.NoToolkitError, match="PRECISE_NO_CUDA=1"):
        cuda.find_toolkit()
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(cuda.NoToolkitError, match="not a CUDA build"):
        cuda.find_toolkit()


def test_cards_are_read_from_the_drivers_files(tmp_path):
    assert cuda.gpu_models() == []
    for i, model in enumerate(["NVIDIA H100", "NVIDIA A100", "NVIDIA H100"]):
        script(tmp_path / f"gpus/{i}", f"Model: \t\t {model}\nIRQ: \t {i}\n")
    assert cuda.gpu_models() == ["NVIDIA A100", "NVIDIA H100"]
    (tmp_path / "gpus/unreadable").mkdir()
    assert cuda.gpu_models() == []


@pytest.fixture
def put_cards(tmp_path, monkeypatch):
    """Gives child processes a torch that sees these cards, unless they are hidden from it."""

    def put(*capabilities, listed_by_driver=True):
        stand_in = f"""
import os, types
cards = [] if "CUDA_VISIBLE_DEVICES" in os.environ else {list(capabilities)}
cuda = types.SimpleNamespace(
    device_count=lambda: len(cards),
    get_device_capability=cards.__getitem__,
    get_arch_list=lambda: ["sm_80", "sm_90a", "sm_120", "compute_120"] if cards else [],
)
"""
        script(tmp_path / "modules/torch.py", stand_in)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "modules"))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        if capabilities and listed_by_driver:
            script(tmp_path / "gpus/0", "Model: a card")

    return put


@pytest.mark.parametrize(
    ("variable", "cards", "expected"),
    [
        ("", [], "7.5;8.0;9.0+PTX"),
        ("native", [], "7.5;8.0;9.0+PTX"),
        ("8.0 8.6+PTX", [(9, 0)], "8.0;8.6+PTX"),
        ("", [(9, 0)], "9.0+PTX"),
        ("native", [(10, 0), (8, 6), (8, 6)], "8.6;10.0+PTX"),
        ("", [(8, 9), (12, 0)], "8.6;10.0+PTX"),  # which this nvcc does not know
    ],
)
def test_architectures(tmp_path, monkeypatch, put_cards, variable, cards, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", variable)
    put_cards(*cards)
    assert cuda.architectures(toolkit_in(tmp_path / "toolkit")) == expected


def test_a_card_that_is_newer_than_torch(put_cards):
    put_cards((15, 1))
    assert cuda._cards() == ["12.0"]


def test_a_binary_that_machines_without_cards_will_share_has_the_defaults_too(tmp_path, put_cards):
    put_cards((8, 6), listed_by_driver=False)
    assert cuda.architectures(toolkit_in(tmp_path / "toolkit")) == "7.5;8.0;8.6;9.0+PTX"


def test_the_build_is_told_the_toolkit_and_the_architectures(tmp_path, monkeypatch, put_cards):
    put_cards()
    toolkit = toolkit_in(tmp_path / "toolkit")
    worker = "import os, sys; get = os.environ.get\n"
    worker += "print(get('CUDA_HOME'), get('TORCH_CUDA_ARCH_LIST'), sys.argv)"
    monkeypatch.setattr(compiler, "_WORKER", worker)
    compiler.compile_extension(tmp_path / "work", toolkit, tmp_path / "log")
    assert (tmp_path / "log").read_text().startswith(f"{toolkit.home} 7.5;8.0;9.0+PTX ")
    assert "cuda_srelu.cu" in (tmp_path / "log").read_text()
