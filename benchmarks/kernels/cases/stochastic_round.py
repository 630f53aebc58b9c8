from functools import partial

import torch
from torch import Tensor, bfloat16, float16, float32

import precise

from ..case import FORWARD, Case, Rival, Shape, compiled, name_of, past_the_cache


def add_random_bits(x: Tensor) -> Tensor:
    """The usual recipe for bfloat16."""
    bits = x.view(torch.int32)
    return ((bits + torch.randint_like(bits, 2**16)) & -(2**16)).view(float32).to(bfloat16)


def rivals(x: Tensor, dtype: torch.dtype) -> dict[str, Rival]:
    recipe = {"eager": Rival(add_random_bits), "compile": compiled(Rival(add_random_bits))}
    return {
        "precise": Rival(lambda x: precise.stochastic_round(x, dtype)),
        "nearest": Rival(lambda x: x.to(dtype)),
        **(recipe if dtype == bfloat16 else {}),
    }


def case(shape: Shape, dtype: torch.dtype) -> Case:
    layout, rivals_of = f"to {name_of(dtype)}", partial(rivals, dtype=dtype)
    return Case("stochastic_round", layout, shape, float32, rivals_of, (FORWARD,), (1.5,))


FULL = [case((2**22,), bfloat16), case((2**22,), float16)]
GPU = [case(past_the_cache((1,), float32), bfloat16)]
SMOKE = [case((64,), float16)]
