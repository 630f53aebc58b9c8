from functools import partial

import torch

import oracle
from differential.draws import lanes
from differential.paths import Path, each_path
from oracle import assert_same_bits

OPERANDS = "x", "cos", "sin"


def draw_rows(draw, most):
    sizes = [1, 2, 3, 4, 5, 9]
    return draw.shape(*[sizes] * draw.any(0, 1, 2, 3, 3, 3, 4), most=most)


def draw_operand(draw, name, shape, dtype, unit, misaligned=False):
    """Each operand has its own order of rows, its own gaps, and its own repeated rows."""
    *rows, width = shape
    if draw.feature(f"{name} repeats"):
        rows = [draw.any(size, 1) for size in rows]
    order = draw.order(len(rows)) if draw.feature(f"{name} is permuted") else range(len(rows))
    # Rows that do not fill whole units are aligned only if there are gaps.
    gaps = draw.feature(f"{name} has gaps") or width % unit != 0
    return draw.tensor(
        (*rows, width), dtype, order=[*order, len(rows)], gaps=gaps, unit=unit, misaligned=misaligned
    )


def check_rotation(draw, both, *, obstacles):
    """Packs serve every call that has none of the `obstacles`."""
    obstacle = draw.any(*obstacles)
    dtype = out_dtype = draw.dtype("x")
    table_dtype = draw.feature("dtype of the tables", torch.float32, torch.float64)
    if dtype == torch.float64:  # or the tables would be copied
        table_dtype = dtype
    if obstacle == "two dtypes":
        out_dtype = draw.any(*(other for other in oracle.DTYPES if other != dtype))
    pairs = lanes(dtype) * draw.any(1, 2, 3, 5) + (obstacle == "odd pairs") * draw.any(-1, 1)
    rest = draw.feature("partial") * lanes(dtype) * draw.any(1, 2, 3) + (obstacle == "odd features")
    rows = draw_rows(draw, most=150)

    def operand(name, width, dtype):
        unit = 1 if obstacle == f"odd strides of {name}" else lanes(dtype)
        return draw_operand(draw, name, (*rows, width), dtype, unit, obstacle == f"shifted {name}")

    x = operand("x", 2 * pairs + rest, dtype).expand(*rows, -1)
    cos, sin = (operand(name, pairs, table_dtype) for name in ("cos", "sin"))
    if draw.feature("rows share their tables") and rows:
        dim = draw.any(*range(len(rows)))
        cos, sin = cos.narrow(dim, 0, 1), sin.narrow(dim, 0, 1)
    interleaved = draw.feature("interleaved")

    if draw.feature("backward"):
        arguments = x, None, cos, sin, interleaved, out_dtype, [True, False, False]
        y, y_cpu = (grads[0] for grads in both(torch.ops.precise.rotary_backward, *arguments))
        sin = -sin
    else:
        y, y_cpu = both(torch.ops.precise.rotary, x, cos, sin, interleaved, out_dtype=out_dtype)
    assert_same_bits(y, y_cpu)
    assert_same_bits(y, oracle.rotary(x, cos, sin, interleaved, out_dtype))


def check_table_grads(draw, both):
    dtype = draw.dtype("x")
    grad_dtype = draw.any(*oracle.DTYPES) if draw.feature("two dtypes") else dtype
    pairs = draw.any(8, 16, 24) if draw.feature("whole packs") else draw.any(1, 3, 13)
    width = 2 * pairs + draw.feature("partial") * draw.any(1, 8)
    rows = list(draw_rows(draw, most=100))
    if draw.feature("long sums"):  # which are cut into slots
        rows = rows[:1]
        rows.insert(draw.any(0, len(rows)), draw.any(129, 257, 300))
    unit = draw.any(1, 8, 8)
    x = draw_operand(draw, "x", (*rows, width), dtype, unit).expand(*rows, -1)
    grad = draw_operand(draw, "grad", (*rows, width), grad_dtype, unit).expand(*rows, -1)
    table_dtype = draw.feature("dtype of the tables", torch.float32, torch.float64)
    kept = [draw.any(size, 1) if size < 100 else 1 for size in rows]
    cos, sin = (
        draw.tensor((*(draw.any(size, size, 1) for size in kept), pairs), table_dtype)
        for _ in range(2)
    )
    interleaved = draw.feature("interleaved")
    wanted = draw.feature("wanted", (True, True), (True, False), (False, True))
    mask = [draw.feature("x wants a gradient"), *wanted]

    results = both(torch.ops.precise.rotary_backward, grad, x, cos, sin, interleaved, dtype, mask)
    for grads in results:
        assert [g is not None for g in grads] == mask
        oracle.check_rotary_tables(x, cos, sin, interleaved, grad, *grads[1:])
    if mask[0]:
        assert_same_bits(results[0][0], results[1][0])


OBSTACLES = ["two dtypes", "odd pairs", "odd features"]
OBSTACLES += [f"{fault} {name}" for fault in ("shifted", "odd strides of") for name in OPERANDS]

PATHS = [
    Path("packs", "rotary_packs_kernel", partial(check_rotation, obstacles=[None]), 250, wide=True),
    # Odd strides need gaps, and some gaps happen to be whole packs.
    Path(
        "general",
        "rotary_general_kernel",
        partial(check_rotation, obstacles=OBSTACLES),
        250,
        share=0.7,
    ),
    Path("table_grads", "rotary_table_grads_kernel", check_table_grads, 120),
]


@each_path(PATHS)
def test_rotary(devices, path):
    devices.compare(path)
