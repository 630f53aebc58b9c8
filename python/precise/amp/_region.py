"""Autocast regions whose devices come from tensors, not from a string."""

import contextlib
from typing import Any

import torch
from torch import nn

from .._core.autocast import device_types, under


def autocast(
    module: nn.Module, dtype: torch.dtype | None = None, enabled: bool = True
) -> "_Region":
    """Open `torch.autocast` for every device type that `module` is on.

    Use it as a context manager or as a decorator, as often as you like. The devices are those of
    the module's parameters and buffers each time the region is entered, or the default device if
    it has none.

    Args:
        module: The model that will run inside the region.
        dtype: `torch.bfloat16` or `torch.float16`. By default each device keeps its current
            autocast dtype: unless changed, bfloat16 on the CPU and float16 on CUDA.
        enabled: With False, autocast is off inside for those devices.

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
    if not isinstance(enabled, bool):
        raise TypeError(f"precise.autocast: enabled must be True or False, got {enabled!r}")
    return _Region(module, dtype, enabled)


class _Region(contextlib.ContextDecorator):
    def __init__(self, module: nn.Module, dtype: torch.dtype | None, enabled: bool) -> None:
        self._module, self._dtype, self._enabled = module, dtype, enabled
        self._open: list[contextlib.AbstractContextManager[None]] = []

    def _recreate_cm(self) -> "_Region":
        """For each call of a decorated function, which may come from any thread."""
        return _Region(self._module, self._dtype, self._enabled)

    def __enter__(self) -> None:
        tensors = [*self._module.parameters(), *self._module.buffers()] or [torch.empty(0)]
        kinds = device_types(tensors)
        if self._enabled and not kinds:
            raise ValueError(
                f"precise.autocast: the module is on '{tensors[0].device.type}', which has no "
                "autocast. Move it to the device that it will run on first."
            )
        region = under([(kind, self._enabled, self._dtype) for kind in kinds])
        region.__enter__()
        self._open.append(region)

    def __exit__(self, *exception: Any) -> None:
        self._open.pop().__exit__(None, None, None)
