from functools import partial

import torch

import optim_oracle
from differential.paths import Path, each_path
from oracle import assert_same_bits

ARRAYS = "param", "grad", "remainder", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


def draw_arrays(draw, shape, dtypes, *, shifted=None, scattered=None):
    """One parameter's arrays. They share a dense layout, but for the one that is `scattered`."""
    order, arrays = draw.order(2), []
    for name, dtype in zip(ARRAYS, dtypes, strict=True):
        values = draw.values(shape)
        if name == "remainder":
            values = (values * 10000).clamp(-(2**15), 2**15 - 1)
        elif name.endswith("_sq"):
            values = values.square()
        layout = {"order": draw.order(2), "gaps": True} if name == scattered else {"order": order}
        arrays.append(draw.place(values.to(dtype), misaligned=name == shifted, **layout))
    return arrays


def draw_dtypes(choose):
    dtype = choose("dtype", *optim_oracle.NARROW)
    grad = choose("dtype of the gradient", "the same", torch.float32)
    moments = choose("dtype of the moments", torch.bfloat16, torch.float32)
    return dtype, dtype if grad == "the same" else grad, torch.int16, *[moments] * 3


def whole(tensor):
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def check_step(draw, both, parameters, amsgrad):
    options = {
        "beta1": 0.9,
        "beta2": draw.any(0.95, 0.999),
        "eps": 1e-8,
        "weight_decay": draw.any(0, 0.1),
        "maximize": draw.any(False, True),
        "seed": draw.random.getrandbits(63),
    }
    lr = torch.tensor(0.01, dtype=draw.any(torch.float32, torch.float64))
    scaled = draw.feature("scaled")
    scale, skips = (1000.0, draw.any(0, 0, 0, 1)) if scaled else (1.0, 0)
    scaler = [torch.tensor(scale), torch.tensor(float(skips))] if scaled else []
    steps = [draw.any(1, 2, 77, 5000) for _ in parameters]
    ids = [draw.random.getrandbits(40) for _ in parameters]
    offsets = [draw.any(0, 13, 2**32 - 5, 2**40) for _ in parameters]
    lists = [list(arrays) for arrays in zip(*parameters, strict=True)]
    if not amsgrad:
        lists[5] = []
    counts = [torch.tensor(float(step)) for step in steps]
    arguments = *lists, counts, lr, ids, offsets, *options.values(), *scaler

    after, after_cpu = both(torch.ops.precise.adamw_, *arguments)
    for actual, expected in zip(after[:6], after_cpu[:6], strict=True):
        for a, b in zip(actual, expected, strict=True):
            assert_same_bits(whole(a), whole(b))
    options |= {"lr": lr.item(), "grad_scale": scale}
    for i in {0, draw.random.randrange(len(parameters)), len(parameters) - 1}:
        param, grad, remainder, *moments = (arrays[i] for arrays in lists if arrays)
        expected = [param, remainder, *moments]
        if not skips:
            numbers = steps[i], ids[i], offsets[i]
            expected = optim_oracle.adamw(param, grad, remainder, moments, *numbers, options)
        for k, value in zip([0, 2, 3, 4, 5], expected, strict=False):
            assert_same_bits(after[k][i], value)


def check(draw, both, *, misaligned):
    """A few parameters of the same dtypes. A block takes 8192 elements, in four turns."""
    dtypes, amsgrad = draw_dtypes(draw.feature), draw.feature("amsgrad")
    tail = draw.feature("tail")
    parameters = []
    for _ in range(draw.any(1, 2, 3)):
        shape = draw.any(1, 3), draw.any(8, 64, 64, 704, 2048, 8192) + tail * draw.any(1, 7)
        shifted = draw.any(*ARRAYS[: 5 + amsgrad]) if misaligned else None
        parameters.append(draw_arrays(draw, shape, dtypes, shifted=shifted))
    check_step(draw, both, parameters, amsgrad)


def check_many(draw, both):
    """More parameters than one launch takes, among them some of other dtypes and layouts."""
    usual = draw_dtypes(draw.feature)
    parameters = []
    for _ in range(draw.any(44, 45, 60, 100)):
        shape = draw.shape([0, 1, 1, 1, 2, 3], [1, 8, 8, 9, 24, 24, 33, 40, 8193], most=9000)
        dtypes, layout = usual, {}
        if len(parameters) >= 44 and draw.any(False, False, False, True):
            dtypes = draw_dtypes(lambda name, *options: draw.any(*options))
            layout = {draw.any("shifted", "scattered"): draw.any(*ARRAYS)}
        parameters.append(draw_arrays(draw, shape, dtypes, **layout))
    check_step(draw, both, parameters, amsgrad=draw.any(False, True))


PATHS = [
    # A step that is skipped moves nothing.
    Path("packs", "adamw_step_kernel", partial(check, misaligned=False), 50, wide=True, share=0.7),
    Path("lanes", "adamw_step_kernel", partial(check, misaligned=True), 60, wide=False),
    Path("many", "adamw_step_kernel", check_many, 14),
]


@each_path(PATHS)
def test_adamw(devices, path):
    devices.compare(path)
