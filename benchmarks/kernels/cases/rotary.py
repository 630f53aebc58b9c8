from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, float64

import precise

from ..case import BACKWARD, COPY, FORWARD, Case, Rival, Shape, Target, compiled, past_the_cache


def formula(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Computes in the tables' dtype."""
    wide = x.to(cos.dtype)
    a, b = wide.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else wide.chunk(2, -1)
    turned = a * cos - b * sin, a * sin + b * cos
    joined = torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)
    return joined.to(x.dtype)


def complex_product(x: Tensor, turn: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turn).flatten(-2).to(x.dtype)


def tables_for(x: Tensor, dtype: torch.dtype, learned: bool = False) -> tuple[Tensor, ...]:
    positions = torch.arange(x.shape[1], dtype=float64, device=x.device)
    exponents = torch.arange(0, x.shape[-1], 2, dtype=float64, device=x.device) / x.shape[-1]
    angles = positions[:, None, None] * 10000**-exponents
    return tuple(table.to(dtype).requires_grad_(learned) for table in (angles.cos(), angles.sin()))


def rivals(x: Tensor, layout: str, with_compiled: bool) -> dict[str, Rival]:
    interleaved, learned = "interleaved" in layout, "learned tables" in layout
    tables = tables_for(x, float32 if "float32 tables" in layout else float64, learned)
    eager = Rival(partial(formula, interleaved=interleaved), tables)
    return {
        "precise": Rival(partial(torch.ops.precise.rotary, interleaved=interleaved), tables),
        "eager": eager,
        # Interleaved pairs are complex numbers, and one complex product beats six real ops.
        **({"complex": Rival(complex_product, (torch.complex(*tables),))} if interleaved else {}),
        **({"compile": compiled(eager)} if with_compiled else {}),
        "eager_narrow": Rival(eager.function, tables_for(x, x.dtype, learned)),
        "copy": COPY,
    }


def case(layout: str, shape: Shape, dtype: torch.dtype, **options: Any) -> Case:
    made = partial(rivals, layout=layout, with_compiled=options.get("is_headline", False))
    tables = (4 if "float32 tables" in layout else 8) / (dtype.itemsize * shape[0] * shape[2])
    traffic = 2 + tables, (3 + 2 * tables if "learned tables" in layout else 2 + tables)
    return Case("rotary", layout, shape, dtype, made, (FORWARD, BACKWARD), traffic, **options)


def fused_rivals(x: Tensor) -> dict[str, Rival]:
    operands = x.new_ones(x.shape[-1]), *tables_for(x, float32)
    return {
        "precise": compiled(Rival(lambda x, a, *tables: precise.rotary(x * a, *tables), operands)),
        "compile": compiled(Rival(lambda x, a, *tables: formula(x * a, *tables), operands)),
        "copy": COPY,
    }


def fused(dtype: torch.dtype) -> Case:
    op = "compiled rotary(x * a)"
    return Case(op, "float32 tables", USUAL, dtype, fused_rivals, (FORWARD,), None)


USUAL = 1, 4096, 12, 128
HEADS_OF_72 = 1, 4096, 16, 72
PAIRINGS = "halves", "interleaved"
OF_COPY = (Target(FORWARD, "copy", 1.7),)

FULL = [
    *(case(pairing, USUAL, bfloat16, targets=OF_COPY, is_headline=True) for pairing in PAIRINGS),
    *(case("halves", USUAL, dtype) for dtype in (float32, float16)),
    case("halves", (1, 1, 12, 128), bfloat16),
    case("halves, float32 tables", USUAL, bfloat16),
    case("halves, learned tables", USUAL, bfloat16),
    case("halves", HEADS_OF_72, bfloat16),
    *map(fused, (bfloat16, float32)),
]
GPU = [
    case(layout, past_the_cache(shape, bfloat16), bfloat16, is_headline=i < len(PAIRINGS))
    for i, (layout, shape) in enumerate(
        [
            *((p, USUAL) for p in PAIRINGS),
            ("halves, learned tables", USUAL),
            ("halves", HEADS_OF_72),
        ]
    )
]
SMOKE = [
    case("interleaved", (1, 8, 2, 16), bfloat16),
    case("halves, learned tables", (1, 8, 2, 6), bfloat16),
]
