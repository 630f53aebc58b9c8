"""torch's switches and the random generators, put back after a tool has run.

Some switches belong to a thread and some to the process. Of tools that overlap in several threads,
the first to start notes the process's, and the last to end puts them back.
"""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils import _python_dispatch

from . import autocast
from .undo import Region

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Restore = Callable[[], object]

_lock = threading.RLock()
_running: set["Switches"] = set()
_at_first: dict[object, _Restore] = {}  # What the first of those found.
_before_eager: dict[object, _Restore] = {}  # What the first eager one found.


def tool(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorate the entry point of a tool that runs a user's code.

    However it ends, the switches and the CPU's generators are as they were and every `Region` is
    closed. See Note [Surviving an interrupt].
    """

    @functools.wraps(fn)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        switches = Switches()
        try:
            with switches:
                return fn(*args, **kwargs)
        except BaseException:
            switches.close()
            raise

    return run


def outside_inference() -> contextlib.AbstractContextManager[Any]:
    """A region for making tensors that outlive the tool, and may be trained."""
    is_on = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_on else contextlib.nullcontext()


class Switches(Region):
    """Puts back the switches, and the generators of Python, NumPy, the CPU and `devices`.

    Args:
        devices: Where the code inside may draw random numbers.
        eager: Make every module and every cast run where it can be seen, by turning off
            torch.compile, the fast path of torch's transformer layers, and autocast's cache.
    """

    def __init__(self, devices: Iterable[torch.device] = (), *, eager: bool = False) -> None:
        self.eager = eager
        self._devices = {device for device in devices if device.type not in ("cpu", "meta")}
        self._thread = _ThreadState()
        self._generators = _generators(self._devices)

    def rewind(self) -> None:
        """Set the generators as they were at the start, to draw the same numbers again."""
        for restore in self._generators.values():
            restore()

    def _begin(self) -> None:
        with _lock:
            _running.add(self)
            _at_first.update(_process_switches() | _generators(self._devices) | _at_first)
            if self.eager:
                _before_eager.update(_eager_switches() | _before_eager)
                torch.backends.mha.set_fastpath_enabled(False)
                if "stance" in _before_eager:
                    torch.compiler.set_stance("force_eager")
        if self.eager:
            torch.set_autocast_cache_enabled(False)
            torch.autocast_increment_nesting()  # Or a region in the model would clear the cache.

    def _end(self) -> None:
        self._thread.restore()
        with _lock:
            self.rewind()
            _running.discard(self)
            if not any(other.eager for other in _running):
                _drain(_before_eager)
            if not _running:
                _drain(_at_first)


def _drain(saved: dict[object, _Restore]) -> None:
    for restore in saved.values():
        restore()
    saved.clear()


def _generators(devices: Iterable[torch.device]) -> dict[object, _Restore]:
    # torch.random.fork_rng does the same, but only once: an interrupt in it loses the state.
    saved: dict[object, _Restore] = {
        "random": functools.partial(random.setstate, random.getstate()),
        "cpu": functools.partial(torch.set_rng_state, torch.get_rng_state()),
    }
    if numpy := sys.modules.get("numpy"):
        state = numpy.random.get_state(legacy=False)
        saved["numpy"] = functools.partial(numpy.random.set_state, state)
    for device in devices:
        backend = torch.get_device_module(device)
        state = backend.get_rng_state(device)
        saved[device] = functools.partial(backend.set_rng_state, state, device)
    return saved


def _switch(get: Callable[[], Any], put: Callable[[Any], object]) -> _Restore:
    before = get()
    return lambda: get() == before or put(before)


def _process_switches() -> dict[object, _Restore]:
    saved: dict[object, _Restore] = {
        "dtype": _switch(torch.get_default_dtype, torch.set_default_dtype),
        "anomaly": _switch(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda state: torch.set_anomaly_enabled(*state),
        ),
        "modes": _switch(_mode_flags, _set_mode_flags),
    }
    with contextlib.suppress(RuntimeError):  # It has no one value once set backend by backend.
        saved["matmul"] = _switch(
            torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
        )
    return saved


def _eager_switches() -> dict[object, _Restore]:
    mha = torch.backends.mha
    saved: dict[object, _Restore] = {
        "fast path": _switch(mha.get_fastpath_enabled, mha.set_fastpath_enabled)
    }
    if frames := sys.modules.get("torch._dynamo.eval_frame"):  # Else nothing is compiled.
        saved["stance"] = _switch(lambda: frames._stance, frames._set_stance)
    return saved


def _mode_flags() -> dict[str, bool]:
    """Dispatch modes set these for the whole process, and they turn torch.compile off."""
    return {
        name: value for name, value in vars(_python_dispatch).items() if name.startswith("_is_in_")
    }


def _set_mode_flags(flags: dict[str, bool]) -> None:
    if mirror := getattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals", None):
        mirror(flags["_is_in_any_mode_without_ignore_compile_internals"])
    vars(_python_dispatch).update(flags)


def _saving_hooks() -> object:
    """The innermost pair of hooks on saved tensors, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


class _ThreadState:
    """Grad mode, autocast, and the stacks of dispatch modes, function modes and saving hooks."""

    def __init__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._autocast = autocast.states()
        self._cache = torch.is_autocast_cache_enabled()
        self._depth = autocast.depth()
        self._dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()
        self._function_modes = torch._C._len_torch_function_stack()
        self._saving_hooks = _saving_hooks()

    def restore(self) -> None:
        if _python_dispatch._get_current_dispatch_mode_stack() != self._dispatch_modes:
            while torch._C._len_torch_dispatch_stack():
                _python_dispatch._pop_mode()
            for mode in self._dispatch_modes:
                _python_dispatch._push_mode(mode)
        while torch._C._len_torch_function_stack() > self._function_modes:
            torch._C._pop_torch_function_stack()
        while _saving_hooks() not in (self._saving_hooks, None):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        torch.set_grad_enabled(self._grad)
        for kind, on, dtype in self._autocast:
            assert dtype is not None
            torch.set_autocast_enabled(kind, on)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self._cache)
        for _ in range(autocast.depth() - self._depth):
            torch.autocast_decrement_nesting()
        for _ in range(self._depth - autocast.depth()):
            torch.autocast_increment_nesting()
        if not self._depth:
            torch.clear_autocast_cache()
