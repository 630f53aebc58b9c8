from functools import partial

import torch

import oracle
from differential.paths import Path, each_path
from oracle import assert_same_bits


def check(draw, both, *, misaligned):
    source, result = draw.dtype("x"), draw.dtype("the result")
    # A block takes 2048 to 8192 elements.
    rows, columns = draw.any(1, 1, 3, 70), draw.any(8, 24, 64, 256)
    shape = rows, columns + draw.feature("tail") * draw.any(1, 3, 7)
    x = draw.awkward(shape, source, order=draw.order(2), gaps=not misaligned and draw.feature("gaps"))
    if misaligned:  # one element is less than any kernel's widest access
        x = torch.cat([x.new_zeros(1), x.flatten()])[1:]
    y, y_cpu = both(torch.ops.precise.cast, x, result)
    assert_same_bits(y, y_cpu)
    assert_same_bits(y, oracle.round_once(oracle.exact(x), result))


PATHS = [
    Path("packs", "cast_kernel", partial(check, misaligned=False), calls=120, wide=True),
    Path("lanes", "cast_kernel", partial(check, misaligned=True), calls=120, wide=False),
]


@each_path(PATHS)
def test_cast(devices, path):
    devices.compare(path)
