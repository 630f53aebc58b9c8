"""From an exception to the op, the operands and the module behind it."""

from __future__ import annotations

import dataclasses
import re

from torch import Tensor

from .._trace import Inventory
from . import _findings
from ._findings import Finding

_ABOUT_DTYPES = re.compile(
    r"dtype|scalar ?type|(?<!device )\btypes?\b|can't be cast", re.IGNORECASE
)
_ABOUT_DEVICES = re.compile(r"device|\b(cpu|cuda|meta|mps|xpu)\b", re.IGNORECASE)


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
