from functools import partial

import torch
from torch import Tensor, bfloat16, float32, float64

import precise

from ..case import FORWARD, Case, Rival, Shape, compiled, name_of, past_the_cache


def rivals(x: Tensor, dtype: torch.dtype) -> dict[str, Rival]:
    return {
        "precise": Rival(lambda x: torch.ops.precise.cast(x, dtype)),
        "eager": Rival(lambda x: x.to(dtype)),
    }


def case(shape: Shape, source: torch.dtype, target: torch.dtype) -> Case:
    layout, traffic = f"to {name_of(target)}", 1 + target.itemsize / source.itemsize
    return Case(
        "cast", layout, shape, source, partial(rivals, dtype=target), (FORWARD,), (traffic,)
    )


def fused_rivals(x: Tensor) -> dict[str, Rival]:
    skip = (torch.randn_like(x),)
    return {
        "precise": compiled(Rival(lambda x, skip: precise.cast(x + skip, bfloat16), skip)),
        "compile": compiled(Rival(lambda x, skip: (x + skip).to(bfloat16), skip)),
    }


FULL = [
    case((2**22,), float64, bfloat16),
    case((2**21,), bfloat16, float64),
    Case(
        "compiled cast(x + skip)", "to bfloat16", (2**22,), float32, fused_rivals, (FORWARD,), None
    ),
]
GPU = [case(past_the_cache((1,), float64), float64, bfloat16)]
SMOKE = [case((64,), float64, bfloat16)]
