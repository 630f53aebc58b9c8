"""Keeps the CUDA kernels away from cards that cannot run them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from .._ops import OPS, Op

# For a device that has no kernels of ours, the binary runs the formula in ATen ops.
_NO_KERNELS = torch.DispatchKeySet(torch.DispatchKey.XPU)
_libraries: list[torch.library.Library] = []


def avoid(capabilities: Collection[tuple[int, int]]) -> None:
    def lacks_code(device: torch.device) -> bool:
        return device.type == "cuda" and torch.cuda.get_device_capability(device) in capabilities

    _libraries.append(reroute(lacks_code))


def reroute(lacks_code: Callable[[torch.device], bool]) -> torch.library.Library:
    """Lasts as long as the result is kept. It costs every call a step through Python."""

    def select(op: Op, keys: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        leaders = first[:1] if isinstance(first, list) else [first]
        if any(tensor is not None and lacks_code(tensor.device) for tensor in leaders):
            keys = _NO_KERNELS
        return op.overload.redispatch(
            keys.remove(torch.DispatchKey.BackendSelect), first, *args, **kwargs
        )

    library = torch.library.Library("precise", "IMPL")
    for op in OPS.values():
        library.impl(op.name, partial(select, op), "BackendSelect", with_keyset=True)
    return library
