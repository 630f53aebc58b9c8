"""On a GPU, linear has no kernel of its own. It casts tiles, and calls torch's product."""

from functools import partial

import numpy as np
import torch

import oracle
from differential.paths import Path, each_path
from oracle import exact

NARROW = torch.float16, torch.bfloat16


def draw_sizes(draw):
    """As (rows, columns, depth). A tile's side is at most 2048."""
    sizes = [draw.any(1, 3, 8, 17) for _ in range(3)]
    if (long := draw.feature("long side", None, 0, 1, 2)) is not None:
        sizes[long] = draw.any(2048, 2049, 4200)
    return sizes


def draw_matrix(draw, name, shape, dtype):
    order = (1, 0) if draw.feature(f"{name} is transposed") else (0, 1)
    layout = {"gaps": draw.feature(f"{name} has gaps"), "misaligned": draw.any(False, False, True)}
    return draw.tensor(shape, dtype, order=order, **layout)


def check(draw, both, *, narrow):
    dtype = draw.feature("dtype of the weight", *NARROW)
    rows, columns, depth = draw_sizes(draw)
    x = draw_matrix(draw, "x", (rows, depth), dtype if narrow else torch.float32)
    weight = draw_matrix(draw, "weight", (columns, depth), dtype)
    bias = draw.tensor((columns,), draw.any(dtype, torch.float32)) if draw.feature("bias") else None
    out_dtype = torch.float32 if draw.feature("wide result") else dtype
    grad = draw.tensor((rows, columns), out_dtype, order=draw.order(2))
    mask = [draw.feature("x wants a gradient"), draw.feature("weight wants a gradient")]
    mask.append(bias is not None and draw.any(False, True))

    a, w, g = exact(x), exact(weight), exact(grad)
    for y in both(torch.ops.precise.linear, x, weight, bias, out_dtype=out_dtype):
        oracle.check_product(y, a, w.T, torch.float32, 0.0 if bias is None else exact(bias))
    dtypes = x.dtype, None if bias is None else bias.dtype
    for grads in both(torch.ops.precise.linear_backward, grad, x, weight, *dtypes, mask):
        assert [t is not None for t in grads] == mask
        for actual, factors in zip(grads, [(g, w), (g.T, a), (g.T, np.ones(rows))], strict=True):
            if actual is not None:
                oracle.check_product(actual, *factors, torch.float32)


PATHS = [
    Path("tensor_cores", "aten::mm.dtype", partial(check, narrow=True), 60),
    Path("widened", "cast_kernel<(Half|BFloat16), float>", partial(check, narrow=False), 60),
]


@each_path(PATHS)
def test_linear(devices, path):
    devices.compare(path)
