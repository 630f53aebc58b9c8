from functools import partial

import torch

import oracle
from differential.paths import Path, each_path
from oracle import assert_same_bits


def draw_elements(draw, misaligned):
    """The input of an op that maps element to element. A block takes 2048 to 8192 of them."""
    source = draw.dtype("x")
    rows, columns = draw.any(1, 1, 3, 3, 3, 35), draw.any(8, 24, 64, 256)
    shape = rows, columns + draw.feature("tail") * draw.any(1, 3, 7)
    x = draw.awkward(
        shape, source, order=draw.order(2), gaps=not misaligned and draw.feature("gaps")
    )
    if misaligned:  # one element is less than any kernel's widest access
        x = torch.cat([x.new_zeros(1), x.flatten()])[1:]
    return x


def check(draw, both, *, misaligned):
    x, result = draw_elements(draw, misaligned), draw.dtype("the result")
    y, y_cpu = both(torch.ops.precise.cast, x, result)
    assert_same_bits(y, y_cpu)
    assert_same_bits(y, oracle.round_once(oracle.exact(x), result))


PATHS = [
    Path("packs", "cast_kernel", partial(check, misaligned=False), calls=100, wide=True),
    Path("lanes", "cast_kernel", partial(check, misaligned=True), calls=100, wide=False),
]


@each_path(PATHS)
def test_cast(devices, path):
    devices.compare(path)
