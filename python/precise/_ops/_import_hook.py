"""Running a function once a module has been imported, without importing it."""

import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch


def when_imported(name: str, callback: Callable[[], None], failure: str) -> None:
    """Calls `callback` now if the module `name` is loaded, or else as soon as it is.

    If the callback finds that torch's private API has changed, `failure` is given as a warning. It
    runs inside torch's own import, which must not fail on our account.
    """

    def call_or_warn() -> None:
        try:
            callback()
        except (ImportError, AttributeError, TypeError) as error:
            message = f"{failure} on torch {torch.__version__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    if sys.modules.get(name) is not None:
        call_or_warn()
    else:
        sys.meta_path.insert(0, _Finder(name, call_or_warn))


class _Finder:
    # It stays on `sys.meta_path`: removing it could make another thread's import skip a finder.

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Loader, callback: Callable[[], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader  # Leaves no trace of this class.
        self._loader.exec_module(module)
        self._callback()
