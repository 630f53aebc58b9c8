from functools import partial

import torch

import oracle
from differential.draws import lanes
from differential.paths import Path, each_path
from oracle import assert_same_bits

TABLE_DTYPES = torch.float32, torch.float64


def draw_leading(draw, most):
    return draw.shape(*[[1, 2, 3, 4, 5, 9]] * draw.any(0, 1, 2, 3, 3, 3, 4), most=most)


def obstacles_of(*operands):
    """What keeps a call from being served in whole packs."""
    faults = [f"{fault} {name}" for fault in ("shifted", "odd strides of") for name in operands]
    return ["two dtypes", "odd pairs", "odd features", *faults]


class Geometry:
    """Sizes and strides in multiples of a pack, or of half a pack, but for one obstacle."""

    def __init__(self, draw, obstacles, half):
        self.draw, self.obstacle = draw, draw.any(*obstacles)
        self.dtype = self.other_dtype = draw.feature("dtype", *oracle.DTYPES[: 3 if half else 4])
        if self.obstacle == "two dtypes":
            self.other_dtype = draw.any(*(d for d in oracle.DTYPES if d != self.dtype))
        self.unit = lanes(self.dtype) // (2 if half else 1)
        self.pairs = self.unit * (draw.any(1, 3, 9) if half else draw.any(1, 2, 3, 5))
        self.pairs += (self.obstacle == "odd pairs") * draw.any(-1, 1, self.unit // 2)
        self.features = 2 * self.pairs + draw.feature("partial") * self.unit * draw.any(1, 2, 3)
        self.features += (self.obstacle == "odd features") * draw.any(1, self.unit // 2)
        self.interleaved = draw.feature("interleaved")

    def operand(self, name, shape, dtype):
        unit = min(self.unit, lanes(dtype))
        if self.obstacle == f"odd strides of {name}":
            unit = self.draw.any(1, unit // 2)
        return self.draw.rows(name, shape, dtype, unit, self.obstacle == f"shifted {name}")


def check_rotation(draw, both, *, obstacles=(None,), half=False):
    call = Geometry(draw, obstacles, half)
    table_dtype = draw.feature("dtype of the tables", *TABLE_DTYPES)
    if torch.float64 in (call.dtype, call.other_dtype):  # or the tables would be copied
        table_dtype = torch.float64
    rows = draw_leading(draw, most=150)
    x = call.operand("x", (*rows, call.features), call.dtype).expand(*rows, -1)
    cos, sin = (call.operand(name, (*rows, call.pairs), table_dtype) for name in ("cos", "sin"))
    if draw.feature("rows share their tables") and rows:
        dim = draw.any(*range(len(rows)))
        cos, sin = cos.narrow(dim, 0, 1), sin.narrow(dim, 0, 1)

    options = call.interleaved, call.other_dtype
    if draw.feature("backward"):
        results = both(torch.ops.precise.rotary_backward, x, None, cos, sin, *options, [1, 0, 0])
        (y, _, _), (y_cpu, _, _) = results
        sin = -sin
    else:
        y, y_cpu = both(torch.ops.precise.rotary, x, cos, sin, options[0], out_dtype=options[1])
    assert_same_bits(y, y_cpu)
    assert_same_bits(y, oracle.rotary(x, cos, sin, *options))


def check_tables(draw, both, *, obstacles=(None,), half=False):
    call = Geometry(draw, obstacles, half)
    rows = list(draw_leading(draw, most=60))
    if draw.any(False, False, False, True):  # long sums, which are cut into slots
        rows = [min(size, 3) for size in rows[:1]]
        rows.insert(draw.any(0, len(rows)), draw.any(129, 257, 300))
    x, grad = (
        call.operand(name, (*rows, call.features), dtype).expand(*rows, -1)
        for name, dtype in [("x", call.dtype), ("grad", call.other_dtype)]
    )
    kept = [draw.any(size, 1) if size < 100 else 1 for size in rows]
    table_dtype = draw.feature("dtype of the tables", *TABLE_DTYPES)
    cos, sin = (
        draw.tensor((*(draw.any(size, size, 1) for size in kept), call.pairs), table_dtype)
        for _ in range(2)
    )
    wanted = draw.feature("wanted", (True, True), (True, False), (False, True))
    mask = [draw.feature("x wants a gradient"), *wanted]

    arguments = grad, x, cos, sin, call.interleaved, call.dtype, mask
    grads, grads_cpu = both(torch.ops.precise.rotary_backward, *arguments)
    assert [g is not None for g in grads] == mask
    for actual, expected in zip(grads, grads_cpu, strict=True):
        if actual is not None:  # both devices add the terms in one order
            assert_same_bits(actual, expected)
    oracle.check_rotary_tables(x, cos, sin, call.interleaved, grad, *grads[1:])


WHOLE = r"<((Half|BFloat16), (\w+, )?8|float, (\w+, )?4|double, (\w+, )?2),"
HALF = r"<((Half|BFloat16), (\w+, )?4|float, (\w+, )?2),"
ROTATION_OBSTACLES = partial(check_rotation, obstacles=obstacles_of("x", "cos", "sin"))
TABLE_OBSTACLES = partial(check_tables, obstacles=obstacles_of("x", "grad"))
PATHS = [
    Path("packs", "rotary_packs_kernel" + WHOLE, check_rotation, 150),
    Path("half_packs", "rotary_packs_kernel" + HALF, partial(check_rotation, half=True), 100),
    # Some obstacles happen to leave whole or half packs aligned.
    Path("general", "rotary_general_kernel", ROTATION_OBSTACLES, 300, share=0.5),
    Path("table_packs", "rotary_table_packs_kernel" + WHOLE, check_tables, 100),
    Path(
        "half_table_packs", "rotary_table_packs_kernel" + HALF, partial(check_tables, half=True), 70
    ),
    Path("table_general", "rotary_table_general_kernel", TABLE_OBSTACLES, 200, share=0.4),
]


@each_path(PATHS)
def test_rotary(devices, path):
    devices.compare(path)
