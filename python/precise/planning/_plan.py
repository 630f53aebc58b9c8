"""A plan: its steps, its measured errors, and what can be done with it."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from typing import TypeVar

import torch
from torch import nn

from .._core.batches import unwrap
from .._core.switches import tool
from .._core.tensors import is_plain
from .._core.trial import Transaction
from . import _file
from ._apply import checksum, convert, load_into_own_dtypes, misfits, tensors_of
from ._checks import check_model
from ._ops import NARROW
from ._render import render
from ._steps import Step

_M = TypeVar("_M", bound=nn.Module)
_MOST_NAMES = 5


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """How to run a model in 16 bits. :func:`precise.plan` makes one; print it to see its steps.

    Attributes:
        dtype: ``torch.float16`` or ``torch.bfloat16``.
        steps: Each has ``where``, ``what``, ``why`` and ``cost``.
        metric: The name of the metric.
        error: Of the converted model, on the batches of planning.
        cast_error: Of the plain cast. It is infinite if that fails, or its output is not finite.
        met: Whether the output is finite, and within the tolerance if there was one.
        tolerance: As given to :func:`precise.plan`.
        cast_bytes: The size of the plain cast's parameters and buffers.
        headroom: float16's limit over the largest value left in 16 bits. Infinite for bfloat16.
        tightest: Where that value is.
        from_float32: Whether the weights had more than 16 bits when they were planned for.
        sizes: The sizes of the parameters, by which another model is told from this one.
        trusted: Modules that were seen to need no watching, which saves time.
    """

    __module__ = "precise"

    dtype: torch.dtype
    steps: list[Step]
    metric: str = "l2"
    error: float = math.inf
    cast_error: float = math.inf
    met: bool = False
    tolerance: float | None = None
    cast_bytes: int = 0
    headroom: float = math.inf
    tightest: str = ""
    from_float32: bool = False
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    trusted: dict[str, int] = dataclasses.field(default_factory=dict)
    # The steps that `trusted` holds for. After an edit, every module is watched.
    _digest: int | None = None

    def __post_init__(self) -> None:
        if self._digest is None:
            object.__setattr__(self, "_digest", _file.digest(self.steps))

    @property
    def extra_bytes(self) -> int:
        """What the steps add to ``cast_bytes``."""
        return sum(step.extra_bytes for step in self.steps)

    @tool
    def apply(self, model: _M) -> _M:
        """Cast ``model`` in place, with the plan's steps, and return it.

        The model keeps its class, its parameters' identity and its ``state_dict`` keys, and takes
        float32 or 16-bit inputs. It may be on the meta device. Applying twice is harmless.

        Raises:
            ValueError: If the plan was made for another model. Nothing is changed then.
        """
        check_model("Plan.apply", model)
        inner = unwrap(model)
        if problems := list(dict.fromkeys(misfits(inner, self.steps, self.sizes))):
            rest = len(problems) - _MOST_NAMES
            listed = "; ".join(problems[:_MOST_NAMES]) + (f"; and {rest} more" if rest > 0 else "")
            raise ValueError(f"Plan.apply: the plan does not fit {type(inner).__name__}: {listed}")
        for message in self._doubts(inner):  # First, since a warning may be raised as an error.
            warnings.warn(f"Plan.apply: {message}", stacklevel=3)
        trusted = self.trusted if self._digest == _file.digest(self.steps) else {}
        with Transaction(inner):
            convert(inner, self.dtype, self.steps, trusted)
            if any(tensor.is_meta for tensor in tensors_of(inner).values()):
                load_into_own_dtypes(inner)
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as one JSON file."""
        _file.save(vars(self), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a plan that :meth:`save` wrote. This runs no code from the file.

        Raises:
            ValueError: Naming the file, and what is wrong in it.
        """
        return cls(**_file.load(path))

    def __repr__(self) -> str:
        return render(self)

    def _doubts(self, model: nn.Module) -> list[str]:
        tensors = {name: t for name, t in tensors_of(model).items() if is_plain(t)}
        doubts = []
        if others := [
            step.tensor
            for step in self.steps
            if step.tensor in tensors
            and step.checksum not in (None, checksum(tensors[step.tensor], self.dtype))
        ]:
            doubts.append(
                f"the plan's offsets were measured for other weights than those in {others[0]}"
                f"{f' and {len(others) - 1} more' if others[1:] else ''}; plan again for these"
            )
        pins = [step.where for step in self.steps if step.kind == "pin" and step.where in tensors]
        widened = tuple(f"{step.where}." for step in self.steps if step.kind == "widen")
        pins += [name for name in tensors if name.startswith(widened)]
        if self.from_float32 and (lost := [n for n in pins if tensors[n].dtype in NARROW]):
            doubts.append(
                f"{lost[0]} is to be kept in float32, but has been rounded to 16 bits already; "
                "load its float32 values again, or apply the plan before any cast"
            )
        return doubts
