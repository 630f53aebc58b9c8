"""What a floating-point format can resolve, and what the checker asks of it."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

# The relative error in a gradient that a pass must rule out.
TARGETS = {torch.float64: 1e-4, torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}

# The smallest step, in units in the last place. The 16-bit formats have none to spare.
_SMALLEST_STEPS = {torch.float64: 2**20, torch.float32: 8, torch.float16: 1, torch.bfloat16: 1}

# The widest tread of a staircase that passes for rounding, as a share of the input: that of the
# next narrower format, such as TF32 inside a float32 kernel.
_TREADS = {torch.float64: 2**-22, torch.float32: 2**-9, torch.float16: 0.0, torch.bfloat16: 0.0}

# Factors for `random_weights` that leave them exact in every dtype. They are no powers of two, so
# the backward rounds in another way, and shows how much of its answer is rounding.
RESCALINGS = (11 / 16, 13 / 16, 9 / 16)


@dataclass(frozen=True)
class Precision:
    """The coarsest of the formats that lie between an input and the outputs."""

    eps: float
    subnormal: float
    largest: float
    target: float
    smallest_step: float
    tread: float

    @classmethod
    @functools.cache
    def of(cls, *dtypes: torch.dtype) -> "Precision":
        infos = [torch.finfo(dtype) for dtype in dtypes]
        coarsest = max(dtypes, key=TARGETS.__getitem__)
        eps = torch.finfo(coarsest).eps
        return cls(
            eps=eps,
            subnormal=max(info.smallest_normal * info.eps for info in infos),
            largest=min(info.max for info in infos),
            target=TARGETS[coarsest],
            smallest_step=eps * _SMALLEST_STEPS[coarsest],
            tread=_TREADS[coarsest],
        )

    @property
    def is_16_bit(self) -> bool:
        return self.eps >= torch.finfo(torch.float16).eps

    @property
    def slack(self) -> float:
        """The relative error that a right backward may have from its own roundings.

        eps^(2/3) is the best that a central difference reaches on a curved function, so this
        costs little power. It is 5 eps in bfloat16, 10 in float16 and 200 in float32.
        """
        return self.eps ** (2 / 3)

    def ulp(self, values: Tensor) -> Tensor:
        return (binade(values) * self.eps).clamp_min(self.subnormal)


def binade(values: Tensor) -> Tensor:
    """The largest power of two that is at most each float64 value's magnitude."""
    return (values.view(torch.int64) & 0x7FF0_0000_0000_0000).view(torch.float64)


def typical(values: Tensor, default: float = 0.0) -> float:
    """The median of the finite, non-zero magnitudes."""
    values = values[values.isfinite() & (values != 0)]
    return float(values.abs().median()) if values.numel() else default
