"""From an exception to the op, the operands and the module behind it."""

from __future__ import annotations

import dataclasses
import re

import torch
from torch import Tensor

from .._core.nested import tensors_in
from .._trace import Call, Inventory, numeric
from . import _findings
from ._findings import Finding
from ._provenance import Constant, unfit_constant

_ABOUT_DTYPES = re.compile(
    r"dtype|scalar ?type|(?<!device )\btypes?\b|can't be cast", re.IGNORECASE
)
_ABOUT_DEVICES = re.compile(r"device|\b(cpu|cuda|meta|mps|xpu)\b", re.IGNORECASE)
# Arguments whose dtype is meant to differ from the others'.
_SELECTORS = ("mask", "condition", "index", "indices")


@dataclasses.dataclass
class Failure:
    """What is known of an exception. Each level that it passes through adds what it can."""

    error: Exception
    where: str | None = None
    ops: list[str] = dataclasses.field(default_factory=list)  # Innermost first.
    operands: list[str] = dataclasses.field(default_factory=list)
    mixes_dtypes: bool = False
    mixes_devices: bool = False
    under_autocast: bool = False
    in_backward: bool = False
    constant: Constant | None = None

    def note_call(self, call: Call, inventory: Inventory) -> None:
        if not self.ops:
            self.note_op(str(call), call.operands, inventory)
            selectors = tensors_in([call.arguments.get(name) for name in _SELECTORS])
            meant = {id(t) for t in selectors if t.dtype in (torch.bool, torch.int32, torch.int64)}
            self.mixes_dtypes = len({t.dtype for t in call.operands if id(t) not in meant}) > 1
            dtype = call.arguments.get("dtype") or next(
                (t.dtype for t in numeric(call.operands)), None
            )
            if dtype and dtype.is_floating_point and "overflow" in str(self.error):
                self.constant = unfit_constant(call, dtype)
        else:
            self.ops.append(str(call))

    def note_op(self, name: str, operands: list[Tensor], inventory: Inventory) -> None:
        if not self.ops:
            self.operands = [inventory.describe(tensor) for tensor in operands]
            self.mixes_dtypes = len({t.dtype for t in operands}) > 1
            # A CPU scalar goes with any device.
            self.mixes_devices = len({t.device for t in operands if t.ndim or not t.is_cpu}) > 1
        self.ops.append(name)

    @property
    def op(self) -> str | None:
        """Such as `linear (aten.addmm)`: what the module called, and what failed inside it."""
        if len(self.ops) < 2 or self.ops[0].endswith(f".{self.ops[-1]}"):
            return self.ops[0] if self.ops else None
        return f"{self.ops[-1]} ({self.ops[0]})"

    def finding(self) -> Finding | None:
        """A mismatch needs both operands that differ and a message that is about it."""
        where, op, text = self.where or "", self.op or "", str(self.error)
        if self.constant:
            return _findings.unfit_constant(where, self.constant)
        about_dtypes = _ABOUT_DTYPES.search(text)
        if self.mixes_devices and (
            _ABOUT_DEVICES.search(text) or (about_dtypes and not self.mixes_dtypes)
        ):
            return _findings.device_mismatch(where, op, self.operands)
        if not (self.mixes_dtypes and about_dtypes):
            return None
        if self.in_backward:
            return _findings.backward_dtype_mismatch(where, op, self.operands)
        return _findings.dtype_mismatch(where, op, self.operands, self.under_autocast)
