"""Where an op comes from: which module is running, and which line of its code."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ._dispatch import unobserved

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


@contextlib.contextmanager
def watch_modules(
    model: nn.Module,
    enter: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any],
    leave: Callable[[nn.Module, Any], Any],
    fail: Callable[[nn.Module, Exception], object] | None = None,
) -> Iterator[None]:
    """Report each call that this thread makes of `model` or of a module in it.

    `enter(module, args, kwargs)` comes before the module's own hooks. After them comes either
    `leave(module, output)` or `fail(module, error)`. No dispatch mode sees what these three do.
    Like torch's hooks, `enter` may return new `(args, kwargs)`, and `leave` a new output.
    TorchScript modules take no hooks, and are not reported.
    """
    thread = threading.get_ident()
    modules = {m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)}
    running: list[tuple[nn.Module, BaseException | None]] = []  # With what was being handled.

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Copies of a module, such as DataParallel's, have its hooks too.
        if module not in modules or threading.get_ident() != thread:
            return None
        with unobserved():
            replacement = enter(module, args, kwargs)
        running.append((module, sys.exc_info()[1]))
        return replacement

    def after(module: nn.Module, args: Any, output: Any) -> Any:
        if threading.get_ident() != thread or not running or running[-1][0] is not module:
            return None
        _, handling = running.pop()
        error = sys.exc_info()[1]
        with unobserved():
            if not isinstance(error, Exception) or error is handling:
                return leave(module, output)
            if fail:
                fail(module, error)
        return None

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(after, always_call=True))
        yield


def source_line() -> str | None:
    """`file:line` of the model's code that is running now. None inside torch's own modules."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if not code.co_filename.startswith(_LIBRARIES):
            return f"{code.co_filename}:{line}"
        if code is nn.Module.__call__.__code__:
            break
    return None
