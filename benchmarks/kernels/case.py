"""What a row of the benchmark is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, ...]
FORWARD, BACKWARD, BOTH = "forward", "backward", "forward+backward"


@dataclass(frozen=True)
class Rival:
    function: Callable[..., Tensor]
    operands: tuple[Tensor, ...] = ()  # follow x; those that require grad get one
    differentiable: bool = True


@dataclass(frozen=True)
class Target:
    """In the pass `which`, our time should be at most `ratio` times the rival's."""

    which: str
    rival: str
    ratio: float


@dataclass(frozen=True)
class Case:
    op: str  # and the table that it goes in
    layout: str
    shape: Shape
    dtype: torch.dtype
    rivals: Callable[[Tensor], dict[str, Rival]]  # of x; ours is called "precise"
    passes: tuple[str, ...] = (FORWARD, BOTH)
    # How many times each pass must move as many bytes as x has. None if it is not memory-bound.
    traffic: tuple[float, ...] | None = (2, 5)
    targets: tuple[Target, ...] = ()
    is_headline: bool = False  # counts in its table's mean

    @property
    def title(self) -> str:
        return f"{name_of(self.dtype)} {'x'.join(map(str, self.shape))} {self.layout}".strip()

    def new_input(self, device: str) -> Tensor:
        x = torch.randn(self.shape, device=device).to(self.dtype)
        if self.layout == "channels_last":
            x = x.contiguous(memory_format=torch.channels_last)
        return x.requires_grad_()


COPY = Rival(torch.clone, differentiable=False)


def compiled(rival: Rival) -> Rival:
    return Rival(torch.compile(rival.function, fullgraph=True, dynamic=False), rival.operands)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def past_the_cache(shape: Shape, dtype: torch.dtype) -> Shape:
    """`shape` with its first size raised to 256 MiB in all, which no GPU's cache holds."""
    return math.ceil(2**28 / (math.prod(shape[1:]) * dtype.itemsize)), *shape[1:]
