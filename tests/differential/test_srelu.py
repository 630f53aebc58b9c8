from functools import partial

import pytest
import torch

import oracle
from differential.draws import lanes
from differential.paths import Path, each_path
from oracle import assert_same_bits

CENTRES = -0.7, 0.6, 0.2, -0.3  # of the parameters, so that each piece has its share of x


def planes(draw, dtype):
    """As (outer, channels, inner): one channel, or planes that are too long for a tile."""
    if draw.feature("one channel"):
        outer, channels, inner = 1, 1, draw.any(16, 24, 1024, 4096, 9000, 20000)
    else:
        outer, channels, inner = draw.shape([1, 2, 5, 19], [2, 3], [264, 512, 2056], most=20000)
    return outer, channels, inner + draw.feature("ragged") * draw.any(-7, -1, 1, 3)


def columns(draw, dtype):
    inners = [2, 3, 4, 7, 8, 49, 64, 255, 256] if draw.feature("small planes") else [1]
    ragged = draw.feature("ragged")
    # Ragged rows are aligned by taking several at a time, if there are enough.
    outers = [1, 64, 67, 150, 1100] if ragged else [1, 2, 5, 9, 33, 70, 300, 1100]
    channels = [3, 5, 9, 43, 131, 2501] if ragged else [8, 16, 72, 264, 2056]
    return draw.shape(outers, channels, inners, most=20000)


def few_ragged_rows(draw, dtype):
    return draw.shape([2, 3, 7], [3, 43, 1027], [1, 7, 49], most=20000)


def many_slots(draw, dtype):
    return draw.any((1, 1, 45000 * lanes(dtype)), (20000 * lanes(dtype), 3, 1))


def draw_parameter(draw, centre, shape, kind):
    if kind == "default":
        return None
    values = centre + 0.3 * draw.values(shape if kind == "own" else ())
    return draw.place(values.to(draw.any(torch.float32, *oracle.DTYPES)), misaligned=draw.any(0, 1))


def check_call(both, x, parameters, grad, mask):
    y, y_cpu = both(torch.ops.precise.srelu, x, *parameters)
    grads, grads_cpu = both(torch.ops.precise.srelu_backward, grad, x, *parameters, mask)
    assert [g is not None for g in grads] == mask
    assert_same_bits(y, y_cpu)
    if mask[0]:
        assert_same_bits(grads[0], grads_cpu[0])
    oracle.check_srelu(x, parameters, grad, y, grads)


def draw_mask(draw, parameters, wanted):
    mask = [wanted != "parameters"]
    mask += [p is not None and wanted != "x" and draw.any(True, True, False) for p in parameters]
    if wanted != "x" and not any(mask[1:]):
        mask[1:] = [p is not None for p in parameters]
    return mask


def check(draw, both, *, shapes, shifted=(None,)):
    dtype = draw.dtype("x")
    shape = shapes(draw, dtype)
    kinds = ["own"] * 4
    if draw.feature("mixed parameters"):
        kinds = draw.random.sample(["own", "shared", "default", draw.any("own", "default")], 4)
    parameters = [
        draw_parameter(draw, centre, (shape[1], 1), kind)
        for centre, kind in zip(CENTRES, kinds, strict=True)
    ]
    shifted = draw.any(*shifted)
    x = draw.tensor(shape, dtype, misaligned=shifted == "x")
    layout = "dense" if shifted == "grad" else draw.feature("grad", "dense", "uniform", "strided")
    if layout == "uniform":
        grad = draw.tensor((), dtype, misaligned=draw.any(False, True)).expand(shape)
    elif layout == "strided":
        grad = draw.tensor(shape, dtype, order=draw.order(3), gaps=True, unit=lanes(dtype))
    else:
        grad = draw.tensor(shape, dtype, misaligned=shifted == "grad")
    wanted = draw.feature("wanted", "x", "parameters", "both")
    check_call(both, x, parameters, grad, draw_mask(draw, parameters, wanted))


def check_long_sums(draw, both):
    dtype = draw.any(torch.float32, torch.float64)
    shape = many_slots(draw, dtype)
    parameters = [draw_parameter(draw, centre, (shape[1], 1), "own") for centre in CENTRES]
    check_call(both, draw.tensor(shape, dtype), parameters, draw.tensor(shape, dtype), [True] * 5)


def check_samples(draw, both, *, long_planes):
    """Parameters for each sample, with a dimension in between along which they do not vary."""
    dtype, ragged = draw.dtype("x"), draw.feature("ragged")
    if long_planes:
        shape = draw.shape([2, 3], [3, 7], [2, 3], [301 if ragged else 264, 260], most=20000)
    elif ragged:
        shape = draw.shape([2, 3, 5], [67, 130], [17, 33], [1, 1, 3], most=20000)
    else:
        shape = draw.shape([2, 3, 5], [66, 300], [16, 72], [1, 1, 4], most=20000)
    own = shape[0], 1, shape[2], 1
    others = [own, (shape[2], 1), (shape[0], 1, 1, 1), ()] if draw.feature("mixed") else [own]
    shapes = draw.random.sample([own, *(draw.any(*others) for _ in range(3))], 4)
    parameters = [draw_parameter(draw, c, s, "own") for c, s in zip(CENTRES, shapes, strict=True)]
    x = draw.tensor(shape, dtype)
    grad = draw.tensor(() if draw.feature("uniform grad") else shape, dtype).expand(shape)
    wanted = draw.feature("wanted", "x", "parameters", "both")
    check_call(both, x, parameters, grad, draw_mask(draw, parameters, wanted))


PLANES, COLUMNS = "srelu_planes_kernel", "srelu_columns_kernel"
SHIFTED = "x", "x", "grad"
PATHS = [
    Path("planes", PLANES, partial(check, shapes=planes), 100, wide=True),
    Path("shifted_planes", PLANES, partial(check, shapes=planes, shifted=SHIFTED), 80, wide=False),
    Path("columns", COLUMNS, partial(check, shapes=columns), 150, wide=True, share=0.9),
    Path(
        "shifted_columns", COLUMNS, partial(check, shapes=columns, shifted=SHIFTED), 80, wide=False
    ),
    Path("ragged_columns", COLUMNS, partial(check, shapes=few_ragged_rows), 50, wide=False),
    Path("samples_of_planes", PLANES, partial(check_samples, long_planes=True), 50),
    Path("samples_of_columns", COLUMNS, partial(check_samples, long_planes=False), 50),
    Path("long_sums", "srelu_finish_kernel", check_long_sums, 4),
]


@each_path(PATHS)
def test_srelu(devices, path):
    devices.compare(path)


@pytest.mark.emulator
def test_all_samples_share_their_launches(emulator):
    x, parameter = torch.randn(16, 64, 64), torch.randn(16, 1, 64)
    with emulator.launches() as launches:
        torch.ops.precise.srelu(x, *[parameter] * 4)
        torch.ops.precise.srelu_backward(x, x, *[parameter] * 4, [True] * 5)
    assert launches.total() == 3
    assert sum(wide for _, wide in launches) == 2  # the third adds up the sums
