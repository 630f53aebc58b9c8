import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader

import pytest

from precise._ops._import_hook import when_imported

NAME = "module_imported_later"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    file = tmp_path / f"{NAME}.py"
    file.write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    yield file
    sys.modules.pop(NAME, None)


def watch():
    seen = []
    when_imported(NAME, lambda: seen.append(sys.modules[NAME].value), "cannot watch")
    return seen


def test_waits_until_the_module_has_run(source):
    first, second = watch(), watch()
    assert importlib.util.find_spec(NAME).loader.get_source(NAME) == "value = 3"
    assert first == second == []
    module = importlib.import_module(NAME)
    assert first == second == [3]
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader


def test_calls_at_once_if_the_module_is_loaded(source):
    importlib.import_module(NAME)
    assert watch() == [3]


def test_errors_of_the_import_come_through(source):
    seen = watch()
    source.write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        importlib.import_module(NAME)
    source.unlink()
    importlib.invalidate_caches()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(NAME)
    assert seen == []
