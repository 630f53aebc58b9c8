"""Hypothesis strategies for tensors in every layout."""

import math

import torch
from hypothesis import strategies as st

from oracle import DTYPES

dtypes = st.sampled_from(DTYPES)
# Around the widths of vectors, packs and warps.
_SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 31, 33, 49, 64, 130, 257]


def shapes(min_rank=0, max_rank=4, max_size=6000):
    sizes = st.lists(st.sampled_from([*_SIZES, *_SIZES, 0]), min_size=min_rank, max_size=max_rank)

    def shrink(shape):
        while math.prod(shape) > max_size:
            shape[shape.index(max(shape))] //= 3
        return tuple(shape)

    return sizes.map(shrink)


@st.composite
def broadcast_shapes(draw, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, 1])) for size in kept)


@st.composite
def tensors(draw, shape, dtype, device):
    """Normal values with any order of dimensions, gaps, stride-0 dimensions and storage offset."""
    rank = len(shape)
    order, steps, offset = range(rank), [1] * rank, 0
    if draw(st.booleans()):
        order = draw(st.permutations(order))
    if draw(st.integers(0, 2)) == 2:
        steps = [draw(st.sampled_from([1, 1, 2, 0])) for _ in shape]
        offset = draw(st.integers(0, 3))
    strides, extent = [0] * rank, 1
    for dim in reversed(order):
        strides[dim] = extent * steps[dim]
        extent *= max(shape[dim] * steps[dim], 1)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    storage = torch.randn(offset + extent, dtype=torch.float64, generator=generator)
    return storage.to(device, dtype).as_strided(shape, strides, offset)
