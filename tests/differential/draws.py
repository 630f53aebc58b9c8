"""Seeded random choices and tensors, from which the differential tests make their calls."""

import math
import random

import torch

from oracle import DTYPES

PACK_BYTES = 16


def lanes(dtype):
    """How many elements make the widest access of a CUDA thread."""
    return PACK_BYTES // dtype.itemsize


class Draw:
    """The choices of one call.

    A choice with a name is a *feature*. The tests assert that every two features have come together
    on each path, in all their values.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        self.features, self.options = {}, {}

    def any(self, *options):
        return self.random.choice(options)

    def feature(self, name, *options):
        """One of `options`, which are False and True unless given."""
        self.options[name] = options or (False, True)
        self.features[name] = self.any(*self.options[name])
        return self.features[name]

    def dtype(self, name):
        return self.feature(f"dtype of {name}", *DTYPES)

    def shape(self, *sizes, most):
        """One of each list of sizes, with a product of at most `most`."""
        while math.prod(shape := tuple(self.any(*options) for options in sizes)) > most:
            pass
        return shape

    def order(self, rank):
        return self.random.sample(range(rank), rank)

    def values(self, shape):
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)

    def place(self, values, *, order=None, gaps=False, unit=1, misaligned=False):
        """`values` in a storage that ends where they do, and has NaN or -1 between them.

        Args:
            order: The dimensions, outermost first.
            gaps: Whether to leave room after each run of any dimension.
            unit: With gaps, a number that divides every stride but the innermost.
            misaligned: Whether the first element lies off a multiple of 16 bytes.
        """
        strides, extent = [0] * values.dim(), 1
        for dim in reversed(range(values.dim()) if order is None else order):
            strides[dim] = extent
            extent *= values.size(dim)
            if gaps:
                extent = (-(-extent // unit) + self.any(0, 1, 2, 5)) * unit
        pack = lanes(values.dtype)
        offset = self.any(0, 0, pack) + (self.random.randrange(1, pack) if misaligned else 0)
        last = offset + sum(
            (n - 1) * stride for n, stride in zip(values.shape, strides, strict=True)
        )
        filler = math.nan if values.is_floating_point() else -1
        storage = torch.full((max(last, 0) + 1,), filler, dtype=values.dtype)
        return storage.as_strided(values.shape, strides, offset).copy_(values)

    def tensor(self, shape, dtype, **layout):
        return self.place(self.values(shape).to(dtype), **layout)

    def rows(self, name, shape, dtype, unit, misaligned=False):
        """Dense rows that have their own order, their own gaps, and their own repeats."""
        *rows, width = shape
        if self.feature(f"{name} repeats"):
            rows = [self.any(size, 1) for size in rows]
        order = self.order(len(rows)) if self.feature(f"{name} is permuted") else range(len(rows))
        # Rows that do not fill whole units are aligned only if there are gaps.
        gaps = self.feature(f"{name} has gaps") or width % unit != 0
        layout = {"order": [*order, len(rows)], "gaps": gaps, "unit": unit}
        return self.tensor((*rows, width), dtype, misaligned=misaligned, **layout)

    def awkward(self, shape, dtype, **layout):
        """Like `tensor`, with values of every size, ties of both 16-bit dtypes, and non-numbers."""
        kinds, exponents, picks = torch.randint(60, (3, *shape), generator=self.generator)
        values = self.values(shape)
        values = torch.where(kinds < 20, (values * 2048).round() / 2048, values)
        values = torch.where(kinds % 2 == 0, values * 2.0 ** (exponents - 40), values)
        special = torch.tensor(
            [0.0, -0.0, math.inf, -math.inf, math.nan, 65520], dtype=values.dtype
        )
        return self.place(torch.where(kinds > 57, special[picks % 6], values).to(dtype), **layout)
