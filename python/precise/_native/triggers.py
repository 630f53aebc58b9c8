"""Kernels that stand in until the first call of an op, fetch the real ones, and call again.

The ops' schemas exist meanwhile, so whatever only names an op works without a build: loading an
exported program or a TorchScript file, a table of decompositions, a rule that a user registers.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._ops import OPS, Op

_BACKENDS = [
    "CPU",
    "CUDA",
    "XPU",
    "MPS",
    "XLA",
    "HPU",
    "IPU",
    "Lazy",
    "Meta",
    "PrivateUse1",
    "NestedTensor",
    "Other",
]
# The real kernels use none of these keys, so both sets can be registered at once, and a call from
# another thread never finds an op half made. Each call meets one of them before anything has acted
# on the lack of a kernel: the first under a dispatch mode or with a subclass, the last in inference
# mode, and otherwise one of those between.
_KEYS = ["PythonTLSSnapshot", *(f"Autograd{backend}" for backend in _BACKENDS), "BackendSelect"]


class Triggers:
    """`load` must register the real kernels, and then call `remove`."""

    def __init__(self, load: Callable[[], None]) -> None:
        self._load = load
        self._library = torch.library.Library("precise", "IMPL")
        self._in_use: list[object] = []
        for op in OPS.values():
            for key in _KEYS:
                self._library.impl(op.name, partial(self._call, op), key)

    def _call(self, op: Op, *args: Any, **kwargs: Any) -> Any:
        # Dynamo must not trace the build. Importing it only to say so would take seconds.
        (torch.compiler.disable(self._load) if "torch._dynamo" in sys.modules else self._load)()
        return op.overload(*args, **kwargs)

    def remove(self) -> None:
        # Removing a kernel frees it, and this thread and others are still inside these.
        self._in_use = [
            torch.library.get_kernel(op.overload, key) for op in OPS.values() for key in _KEYS
        ]
        self._library._destroy()
        for op in OPS.values():
            op.overload._dispatch_cache.clear()  # Python's dispatcher remembers where keys led
