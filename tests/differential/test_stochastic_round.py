from functools import partial

import torch

import optim_oracle
from differential.paths import Path, each_path
from differential.test_cast import draw_elements
from oracle import assert_same_bits


def check(draw, both, *, misaligned):
    x, dtype = draw_elements(draw, misaligned), draw.feature("dtype", *optim_oracle.NARROW)
    seed = draw.random.randrange(-(2**63), 2**63)
    y, y_cpu = both(torch.ops.precise.stochastic_round, x, dtype, torch.tensor([0, seed])[1:])
    assert_same_bits(y, y_cpu)
    assert_same_bits(y, optim_oracle.stochastic_round(x, dtype, seed))


PATHS = [
    Path("packs", "stochastic_round_kernel", partial(check, misaligned=False), 70, wide=True),
    Path("lanes", "stochastic_round_kernel", partial(check, misaligned=True), 70, wide=False),
]


@each_path(PATHS)
def test_stochastic_round(devices, path):
    devices.compare(path)
