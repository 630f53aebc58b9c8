"""Autocast regions whose devices come from tensors, not from a string."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ._compile import call_while_compiling


def device_types(tensors: Iterable[Tensor]) -> list[str]:
    """The device types of `tensors` that have an autocast, each once."""
    kinds = {tensor.device.type: None for tensor in tensors}
    return [kind for kind in kinds if has_autocast(kind)]


@call_while_compiling  # torch 2.11 cannot trace it.
def has_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind)


def autocast(
    module: nn.Module, dtype: torch.dtype | None = None
) -> "contextlib._GeneratorContextManager[None]":
    """Open `torch.autocast` for every device type that `module` is on.

    Use it as a context manager or as a decorator. The devices are those of the module's parameters
    and buffers each time the region is entered, or the default device if it has none.

    Args:
        module: The model that will run inside the region.
        dtype: `torch.bfloat16` or `torch.float16`. By default each device keeps its current
            autocast dtype: unless changed, bfloat16 on the CPU and float16 on CUDA.

    Example:
        >>> net = torch.nn.Linear(4, 2)
        >>> with precise.autocast(net):
        ...     net(torch.ones(4)).dtype
        torch.bfloat16
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"precise.autocast: module must be an nn.Module, got {type(module).__name__}. "
            "To name a device yourself, use torch.autocast."
        )
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise ValueError(
            f"precise.autocast: dtype must be torch.bfloat16, torch.float16 or None, got {dtype!r}"
        )
    return _region(module, dtype)


@contextlib.contextmanager
def _region(module: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    tensors = [*module.parameters(), *module.buffers()] or [torch.empty(0)]
    kinds = device_types(tensors)
    if not kinds:
        raise ValueError(
            f"precise.autocast: the module is on '{tensors[0].device.type}', which has no "
            "autocast. Move it to the device that it will run on first."
        )
    with _nested_regions(kinds, dtype):
        yield


@contextlib.contextmanager
def _nested_regions(kinds: list[str], dtype: torch.dtype | None) -> Iterator[None]:
    # Recursion, because torch.compile cannot trace torch.autocast in an ExitStack.
    with torch.autocast(kinds[0], dtype=dtype):
        if len(kinds) == 1:
            yield
        else:
            with _nested_regions(kinds[1:], dtype):
                yield
