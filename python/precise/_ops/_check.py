"""Checks of an op's arguments where there is no binary. They say what `csrc/core/checks.h` says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

_NARROW = (torch.float16, torch.bfloat16)
_FLOAT_NUMBERS: tuple[Any, ...] = (5, 6, 7, 15)  # of the four dtypes in c10::ScalarType


def holds(condition: Any) -> bool:
    """Whether `condition` holds. One on data-dependent sizes becomes a run-time assertion."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import expect_true

    return expect_true(condition)


def is_one(size: Any) -> bool:
    """False for a data-dependent size."""
    if isinstance(size, int):
        return size == 1
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(size == 1)


def broadcasts_to(shape: Sequence[int], to: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `to` without enlarging it."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(is_one(a) or holds(a == b) for a, b in pairs)


def refuse_stray_number(op: str, name: str, dtype: torch.dtype | None) -> None:
    """torch takes any number for a dtype, and can crash as it hands it to a kernel in Python."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole block)
        if isinstance(dtype, int) and dtype not in _FLOAT_NUMBERS:
            raise RuntimeError(f"precise::{op}: {name} must be a floating dtype, but got {dtype}")


@dataclass(frozen=True)
class Checker:
    """Checks one call. Making it checks `first`, whose device the other tensors must share."""

    op: str
    first_name: str
    first: Tensor
    entry: int | None = None

    def __post_init__(self) -> None:
        self.tensor(self.first_name, self.first)

    def at_entry(self, index: int) -> "Checker":
        """For arguments that are lists: the messages say which entry is wrong."""
        return replace(self, entry=index)

    def fail(self, message: str) -> NoReturn:
        entry = "" if self.entry is None else f" (entry {self.entry})"
        raise RuntimeError(f"precise::{self.op}: {message}{entry}")

    def dtype(self, name: str, dtype: torch.dtype) -> None:
        if dtype not in (*_NARROW, torch.float32, torch.float64):
            self.fail(f"{name} must be float16, bfloat16, float32 or float64, but got {dtype}")

    def narrow_dtype(self, name: str, dtype: torch.dtype) -> None:
        if dtype not in _NARROW:
            self.fail(f"{name} must be float16 or bfloat16, but got {dtype}")

    def strided(self, name: str, tensor: Tensor | None) -> Tensor:
        """A strided tensor of any dtype, on the right device."""
        if tensor is None:
            self.fail(f"{name} must be a tensor, but got None")
        if tensor.is_nested or tensor.layout != torch.strided:
            layout = str(tensor.layout).removeprefix("torch.").removesuffix("_coo").lstrip("_")
            kind = "a nested one" if tensor.is_nested else f"layout {layout.title()}"
            self.fail(f"{name} must be a plain strided tensor, but got {kind.replace('_', '')}")
        if tensor.device != self.first.device:
            self.fail(
                f"{name} must be on {self.first.device} like {self.first_name}, but is on "
                f"{tensor.device}"
            )
        return tensor

    def tensor(self, name: str, tensor: Tensor | None) -> Tensor:
        """The same, of a floating dtype."""
        tensor = self.strided(name, tensor)
        self.dtype(name, tensor.dtype)
        return tensor

    def tensor_or_cpu_scalar(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.dim() == 0 and tensor.is_cpu:
            Checker(self.op, name, tensor)
        else:
            self.tensor(name, tensor)

    def scalar(self, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
        self.strided(name, tensor)
        if tensor.dtype != dtype or not holds(tensor.numel() == 1):
            self.fail(
                f"{name} must be one element of {dtype}, but got shape {tuple(tensor.shape)} and "
                f"{tensor.dtype}"
            )

    def shape(self, name: str, tensor: Tensor, expected: Sequence[int]) -> None:
        pairs = zip(tensor.shape, expected, strict=False)
        if tensor.dim() != len(expected) or not all(holds(a == b) for a, b in pairs):
            self.fail(f"{name} must have shape {tuple(expected)}, but got {tuple(tensor.shape)}")
