"""What is timed: each op's inputs, and its rivals in their best form."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import precise  # noqa: F401 (registers the ops)

Shape = tuple[int, ...]
FORWARD, BACKWARD, BOTH = "forward", "backward", "forward+backward"


@dataclass(frozen=True)
class Rival:
    function: Callable[..., Tensor]
    operands: tuple[Tensor, ...] = ()  # follow x
    differentiable: bool = True


@dataclass(frozen=True)
class Case:
    op: str
    layout: str
    shape: Shape
    dtype: torch.dtype
    rivals: Callable[[Tensor], dict[str, Rival]]
    passes: tuple[str, ...] = (FORWARD, BOTH)
    # How many times each pass must move as many bytes as x has. None if it is not memory-bound.
    traffic: tuple[float, ...] | None = (2, 5)
    is_target: bool = False

    def new_input(self, device: str) -> Tensor:
        x = torch.randn(self.shape, device=device).to(self.dtype)
        if self.layout == "channels_last":
            x = x.contiguous(memory_format=torch.channels_last)
        return x.requires_grad_()


def compiled(rival: Rival) -> Rival:
    return Rival(torch.compile(rival.function, fullgraph=True, dynamic=False), rival.operands)


COPY = Rival(torch.clone, differentiable=False)


def eager_srelu(x: Tensor, t_l: Tensor, t_r: Tensor, a_l: Tensor, a_r: Tensor) -> Tensor:
    inner = torch.where(x <= t_l, t_l + a_l * (x - t_l), x)
    return torch.where(x >= t_r, t_r + a_r * (x - t_r), inner)


def srelu_rivals(x: Tensor, shared: bool) -> dict[str, Rival]:
    shape = (1,) if shared else (x.shape[1], *[1] * (x.dim() - 2))

    def parameters(dtype: torch.dtype) -> tuple[Tensor, ...]:
        values = -0.8, 0.8, 0.1, 0.1
        return tuple(x.new_full(shape, v, dtype=dtype, requires_grad=True) for v in values)

    # Ours has float32 parameters, as under autocast. The rivals are faster with x's dtype.
    eager = Rival(eager_srelu, parameters(x.dtype))
    return {
        "precise": Rival(torch.ops.precise.srelu, parameters(torch.float32)),
        "eager": eager,
        "compile": compiled(eager),
        "prelu": Rival(torch.ops.aten.prelu, (x.new_full(shape[:1], 0.1, requires_grad=True),)),
        "relu": Rival(F.relu),
        "copy": COPY,
    }


def eager_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Computes in the tables' dtype."""
    wide = x.to(cos.dtype)
    a, b = wide.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else wide.chunk(2, -1)
    turned = a * cos - b * sin, a * sin + b * cos
    return (torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)).to(
        x.dtype
    )


def complex_rotary(x: Tensor, turn: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turn).flatten(-2).to(x.dtype)


def rotary_rivals(x: Tensor, interleaved: bool) -> dict[str, Rival]:
    positions = torch.arange(x.shape[1], dtype=torch.float64, device=x.device)
    exponents = torch.arange(0, x.shape[-1], 2, dtype=torch.float64, device=x.device) / x.shape[-1]
    angles = positions[:, None, None] * 10000**-exponents
    tables = angles.cos(), angles.sin()
    eager = Rival(partial(eager_rotary, interleaved=interleaved), tables)
    return {
        "precise": Rival(partial(torch.ops.precise.rotary, interleaved=interleaved), tables),
        "eager": eager,
        # Interleaved pairs are complex numbers, and one complex product beats six real ops.
        "eager_best": Rival(complex_rotary, (torch.complex(*tables),)) if interleaved else eager,
        "compile": compiled(eager),
        "eager_narrow": Rival(eager.function, tuple(table.to(x.dtype) for table in tables)),
        "copy": COPY,
    }


def linear_rivals(x: Tensor, outputs: int) -> dict[str, Rival]:
    layer = torch.nn.Linear(x.shape[-1], outputs, device=x.device, dtype=torch.float64)
    operands = layer.weight, layer.bias
    return {
        "precise": Rival(torch.ops.precise.linear, operands),
        "eager": Rival(lambda x, *operands: F.linear(x.double(), *operands).to(x.dtype), operands),
    }


def cast_rivals(x: Tensor, dtype: torch.dtype) -> dict[str, Rival]:
    return {
        "precise": Rival(lambda x: torch.ops.precise.cast(x, dtype)),
        "eager": Rival(lambda x: x.to(dtype)),
    }


def srelu(layout: str, shape: Shape, dtype: torch.dtype, **options: Any) -> Case:
    rivals = partial(srelu_rivals, shared=layout == "shared")
    return Case("srelu", layout, shape, dtype, rivals, **options)


def rotary(layout: str, shape: Shape, dtype: torch.dtype, **options: Any) -> Case:
    rivals = partial(rotary_rivals, interleaved=layout == "interleaved")
    traffic = 2 + 8 / (dtype.itemsize * shape[0] * shape[2])  # x, the result and the tables
    passes = FORWARD, BACKWARD
    return Case("rotary", layout, shape, dtype, rivals, passes, (traffic, traffic), **options)


def linear(shape: Shape, outputs: int) -> Case:
    rivals = partial(linear_rivals, outputs=outputs)
    return Case("linear", f"to {outputs}", shape, torch.bfloat16, rivals, traffic=None)


def cast(shape: Shape, source: torch.dtype, target: torch.dtype) -> Case:
    layout, traffic = f"to {name_of(target)}", 1 + target.itemsize / source.itemsize
    return Case(
        "cast", layout, shape, source, partial(cast_rivals, dtype=target), (FORWARD,), (traffic,)
    )


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


USUAL = [
    ("planes", (32, 64, 56, 56)),
    ("channels_last", (32, 64, 56, 56)),
    ("tiny planes", (64, 512, 7, 7)),
    ("features", (8192, 1024)),
]
SHARED = "shared", (32, 64, 56, 56)
PAIRINGS = "halves", "interleaved"


def targets() -> Iterator[Case]:
    for dtype in torch.float32, torch.bfloat16:
        yield from (srelu(layout, shape, dtype, is_target=True) for layout, shape in USUAL)
    yield srelu("shared", (4,), torch.float32)
    yield from (rotary(p, (1, 4096, 12, 128), torch.bfloat16, is_target=True) for p in PAIRINGS)
    yield linear((262144, 16), 4)
    yield linear((16384, 256), 256)
    yield linear((4096, 1024), 1024)
    yield linear((16384, 1024), 1024)
    yield linear((8192, 512), 512)
    yield linear((4096, 16), 1024)
    yield linear((8, 64), 64)


def full() -> Iterator[Case]:
    yield from targets()
    yield from (srelu(layout, shape, torch.float16) for layout, shape in USUAL)
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        yield srelu(*SHARED, dtype)
        yield srelu("features", (32, 256), dtype)
        yield srelu("features", (2048, 4096), dtype)
        yield srelu("planes", (1, 64, 56, 56), dtype)
        yield srelu("planes", (320, 64, 56, 56), dtype)
    for dtype in torch.float32, torch.float16:
        yield rotary("halves", (1, 4096, 12, 128), dtype)
    yield rotary("halves", (1, 1, 12, 128), torch.bfloat16)
    yield cast((2**22,), torch.float64, torch.bfloat16)
    yield cast((2**21,), torch.bfloat16, torch.float64)


def bandwidth_bound(megabytes: float) -> Iterator[Case]:
    """Each fast path, with its first size raised until x has at least this size."""

    def grown(shape: Shape, dtype: torch.dtype) -> Shape:
        return math.ceil(megabytes * 2**20 / (math.prod(shape[1:]) * dtype.itemsize)), *shape[1:]

    for layout, shape in [*USUAL, SHARED]:
        yield srelu(layout, grown(shape, torch.bfloat16), torch.bfloat16)
    for layout, shape in USUAL[:2]:
        yield srelu(layout, grown(shape, torch.float32), torch.float32)
    for pairing in PAIRINGS:
        yield rotary(pairing, grown((1, 4096, 12, 128), torch.bfloat16), torch.bfloat16)
    yield cast(grown((1,), torch.float64), torch.float64, torch.bfloat16)
    yield linear(grown((1, 16), torch.bfloat16), 4)


def smoke() -> Iterator[Case]:
    yield srelu("channels_last", (2, 8, 5, 5), torch.bfloat16, is_target=True)
    yield rotary("interleaved", (1, 8, 2, 16), torch.bfloat16, is_target=True)
    yield linear((64, 16), 4)
    yield cast((64,), torch.float64, torch.bfloat16)


SUITES: dict[str, Callable[[], Iterator[Case]]] = {
    "targets": targets,
    "full": full,
    "gpu-check": partial(bandwidth_bound, 256),
    "smoke": smoke,
}
