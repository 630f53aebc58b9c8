"""Real installs, each in a new venv outside the checkout.

The venvs see this environment's packages through a .pth file and share its cache of binaries, so
neither torch is downloaded nor anything compiled again. Isolated builds fetch setuptools.
"""

import json
import os
import shutil
import site
import subprocess
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest
import torch

from install.machine import USE_AN_OP
from precise import _native

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).resolve().parents[2]
# The last two would hand an outer `make`'s variables to an inner one.
NOT_INHERITED = ("PYTHONPATH", "PRECISE_NO_BUILD", "MAKEFLAGS", "VENV")


def run(*command, cwd, **environment):
    inherited = {k: v for k, v in os.environ.items() if k not in NOT_INHERITED}
    if not _native.module.cuda_architectures:  # or an install would compile them
        inherited["PRECISE_NO_CUDA"] = "1"
    result = subprocess.run(
        command, cwd=cwd, env=inherited | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Venv:
    def __init__(self, root):
        self.root = root.resolve()
        venv.create(self.root, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": self.root}))
        # Last in order, so that an editable install comes first.
        (self.site / "~outer.pth").write_text("\n".join(site.getsitepackages()))

    def python(self, *arguments, cwd=None, **environment):
        return run(self.root / "bin/python", *arguments, cwd=cwd or self.root, **environment)

    def pip(self, *arguments, **environment):
        return self.python("-m", "pip", *arguments, **environment)

    def install(self, *arguments, **environment):
        """Installs with dependencies, of which pip must find none to add or replace."""
        report = self.root / "report.json"
        self.pip("install", "--report", report, *arguments, **environment)
        installed = json.loads(report.read_text())["install"]
        assert [item["metadata"]["name"] for item in installed] == ["torch-precise"]

    def use(self, **environment):
        """Runs an op, and returns where the package and its binary are."""
        code = "print(torch.__file__, precise.__file__, precise._native.module.__file__, sep='\\n')"
        output = self.python("-c", USE_AN_OP + code, **environment)
        its_torch, package, binary = map(Path, output.splitlines())
        assert its_torch == Path(torch.__file__)
        return package.parent, binary

    def check_sources_only(self):
        package, binary = self.use()
        assert package == self.site / "precise"
        assert (package / "py.typed").exists()
        assert not list(package.rglob("*.so"))
        # The binary's folder is named for its sources, so the install has every one of them.
        assert binary == Path(_native.module.__file__)

    def check_bundled_binary(self):
        no_cache = str(self.root / "no-cache")
        package, binary = self.use(CXX="c++", PATH=no_cache, TORCH_EXTENSIONS_DIR=no_cache)
        assert package == self.site / "precise"
        assert binary.is_relative_to(package)


@pytest.fixture
def user(tmp_path):
    return Venv(tmp_path / "venv")


@pytest.fixture
def clone(tmp_path):
    """The files that a commit of the working tree would hold."""
    listing = run("git", "ls-files", "-zco", "--exclude-standard", cwd=CHECKOUT)
    for name in filter(lambda name: (CHECKOUT / name).is_file(), listing.split("\0")):
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, tmp_path / "clone" / name)
    return tmp_path / "clone"


def test_plain_install(user, clone):
    user.install(clone, CXX="no-such-compiler", TORCH_EXTENSIONS_DIR=str(user.root / "no-cache"))
    shutil.rmtree(clone)
    user.check_sources_only()


def test_without_build_isolation(user, clone):
    user.install("--no-build-isolation", clone)
    shutil.rmtree(clone)
    user.check_bundled_binary()


def test_a_failed_build_stops_an_install_without_isolation_unless_waived(user, clone):
    broken = {"CXX": "no-such-compiler", "TORCH_EXTENSIONS_DIR": str(user.root / "no-cache")}
    with pytest.raises(AssertionError, match=r"was not found.*PRECISE_NO_BUILD=1 installs"):
        user.install("--no-build-isolation", clone, **broken)
    user.install("--no-build-isolation", clone, **broken, PRECISE_NO_BUILD="1")
    user.check_sources_only()


def test_sdist(user, clone, tmp_path):
    user.python("-c", "import setuptools.build_meta as b; b.build_sdist('..')", cwd=clone)
    shutil.rmtree(clone)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"CMakeLists.txt", "cmake/sources.cmake"} <= names
    user.install(sdist)
    user.check_sources_only()


def test_wheel(user, clone, tmp_path):
    maker = Venv(tmp_path / "maker").root / "bin/python"
    run("make", "wheel", f"PYTHON={maker}", f"DIST={tmp_path}", cwd=clone)
    shutil.rmtree(clone)
    (wheel,) = tmp_path.glob("*.whl")
    assert not wheel.name.endswith("-any.whl")
    assert f"torch{torch.__version__.partition('+')[0]}" in wheel.name
    user.install(wheel)
    user.check_bundled_binary()


def test_git_url(user, clone):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]:
        run(*git, *command, cwd=clone)
    user.install(f"git+{clone.as_uri()}")
    shutil.rmtree(clone)
    user.check_sources_only()


def test_editable(user, clone):
    user.install("--editable", clone)
    assert user.use()[0] == clone / "python/precise"


@pytest.mark.parametrize("version", ["2.9.1", "2.11.0a0+git1234"])
def test_pip_replaces_neither_an_old_torch_nor_a_vendors(user, clone, version):
    record = user.site / f"torch-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
    user.install("--dry-run", "--no-index", "--no-build-isolation", clone)
