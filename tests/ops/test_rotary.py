import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import precise
import strategies
from oracle import DTYPES, assert_same_bits

each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def make_tables(shape, device, dtype=torch.float64):
    angles = 1000 * torch.rand(shape, dtype=torch.float64)
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def check(x, cos, sin, interleaved, grad=None, wanted=(True, False, False)):
    grad = torch.randn_like(x) if grad is None else grad
    leaves = [t.detach().requires_grad_(w) for t, w in zip([x, cos, sin], wanted, strict=True)]
    y = precise.rotary(*leaves, interleaved, out_dtype=grad.dtype)
    assert_same_bits(y, oracle.rotary(x, cos, sin, interleaved, grad.dtype))
    if any(wanted):
        y.backward(grad)
    if wanted[0]:
        assert_same_bits(leaves[0].grad, oracle.rotary(grad, cos, -sin, interleaved, x.dtype))
    assert [leaf.grad is not None for leaf in leaves] == list(wanted)
    oracle.check_rotary_tables(x, cos, sin, interleaved, grad, leaves[1].grad, leaves[2].grad)
    return y


@each_pairing
@pytest.mark.parametrize("table_dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("features", "pairs"), [(64, 32), (96, 24), (41, 19), (6, 3)])
def test_matches_the_oracle(device, dtype, table_dtype, interleaved, features, pairs):
    x = torch.randn(2, 9, 6, features).to(device, dtype)
    cos, sin = make_tables((9, 1, pairs), device, table_dtype)
    y = check(x, cos, sin, interleaved, wanted=(True,) * 3)
    assert_same_bits(y, precise.reference.rotary(x, cos, sin, interleaved))


@each_pairing
@pytest.mark.parametrize("table_scale", [1, 2.0**-140, 2.0**-60, 2.0**100, 2.0**200])
@pytest.mark.parametrize("x_scale", [1, 2.0**-128, 2.0**-70, 2.0**125])
def test_results_that_float32_would_round_wrongly(x_scale, table_scale, interleaved):
    """See Note [Turning in float32 first]. One pair in each block is a hair off a midpoint."""
    positions, pairs = 400, 40
    a, b = ((torch.randn(positions, 1, pairs) * x_scale).bfloat16().double() for _ in range(2))
    cos, sin = (table * table_scale for table in make_tables(a.shape, "cpu"))
    nearest = (a * cos - b * sin).float().bfloat16()
    midpoint = (nearest.double() + (nearest.view(torch.int16) + 1).view(nearest.dtype).double()) / 2
    aimed = (midpoint * (1 + torch.randn(a.shape).double() * 2**-26) + b * sin) / a
    cos = torch.where(torch.rand(a.shape) < 1 / 16, aimed, cos)
    a[::7, :, 3], b[::11, :, 20], sin[::13, :, 35] = torch.inf, torch.nan, 0
    a[::5, :, 9] = b[::5, :, 9] = -0.0
    x = torch.stack([a, b], -1 if interleaved else -2).flatten(-2).bfloat16().repeat(1, 4, 1)
    with np.errstate(all="ignore"):
        expected = oracle.rotary(x, cos, sin, interleaved, x.dtype)
    assert_same_bits(precise.rotary(x, cos, sin, interleaved), expected)


B, S, H, D = 2, 11, 5, 32
LAYOUTS = {
    "bshd": (lambda qkv: qkv[:, :, 0].contiguous(), (S, 1, D // 2)),
    "bhsd": (lambda qkv: qkv[:, :, 0].transpose(1, 2).contiguous(), (S, D // 2)),
    "transposed": (lambda qkv: qkv[:, :, 0].contiguous().transpose(1, 2), (S, D // 2)),
    "packed": (lambda qkv: qkv[:, :, 1], (S, 1, D // 2)),
    "packed_transposed": (lambda qkv: qkv[:, :, 1].transpose(1, 2), (B, 1, S, D // 2)),
    "per_head": (lambda qkv: qkv[:, :, 2], (B, S, H, D // 2)),
    "one_table_row": (lambda qkv: qkv[:, :, 2], (D // 2,)),
    "channels_last": (
        lambda qkv: qkv[:, :, 0].contiguous(memory_format=torch.channels_last),
        (S, 1, D // 2),
    ),
}


@each_pairing
@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_layouts(device, layout, interleaved):
    view, table_shape = LAYOUTS[layout]
    x = view(torch.randn(B, S, 3, H, D).to(device, torch.bfloat16))
    y = check(x, *make_tables(table_shape, device), interleaved, wanted=(True,) * 3)
    assert y.stride() == torch.empty_like(x).stride()


@settings(max_examples=200)
@given(data=st.data())
def test_any_shape_strides_and_dtypes(device, data):
    draw = data.draw
    leading = draw(strategies.shapes(max_rank=3, max_size=60))
    pairs = draw(st.sampled_from([8, 16, 24, 40, 0, 1, 5, 17]))
    shape = (*leading, 2 * pairs + draw(st.sampled_from([0, 0, 1, 8, 19])))
    dtype = draw(strategies.dtypes)
    x = draw(strategies.tensors(shape, dtype, device))
    grad = draw(strategies.tensors(shape, draw(st.just(dtype) | strategies.dtypes), device))
    cos, sin = (
        draw(
            strategies.tensors(
                (*draw(strategies.broadcast_shapes(leading)), pairs),
                draw(strategies.dtypes),
                device,
            )
        )
        for _ in range(2)
    )
    check(x, cos, sin, draw(st.booleans()), grad, [not draw(st.booleans()) for _ in range(3)])


@pytest.mark.parametrize("rank", [8, 10])
def test_many_dimensions(device, rank):
    x = torch.randn(*[2] * rank, 4, dtype=torch.float16, device=device)
    check(x, *make_tables((*[2, 1] * (rank // 2), 2), device), False, wanted=(True,) * 3)


@pytest.mark.parametrize("table_shape", [(8,), (3, 8)])
def test_a_small_table_with_many_terms(device, table_shape):
    x = torch.randn(7, 143, 3, 16, device=device)[:, 1:]
    check(x, *make_tables(table_shape, device), False, wanted=(True,) * 3)


def test_more_rows_than_a_grid_dimension(device):
    check(torch.randn(65537, 2, device=device), *make_tables((65537, 1), device), True)


@each_pairing
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rare_midpoints_and_nans_in_any_lane(device, dtype, interleaved):
    """One awkward result per row, so that no other makes its block take the careful path."""
    table = oracle.magnitudes(dtype)
    midpoints = torch.from_numpy((table[:-1] + table[1:])[::7] / 2)
    nans = torch.tensor([-1, 2**63 - 1] * 40).view(torch.float64)
    awkward = torch.cat([midpoints * (1 + 2**-40), midpoints * (1 - 2**-40), nans])
    cos, sin = make_tables((len(awkward), 40), "cpu")
    rows = torch.arange(len(awkward))
    cos[rows, rows % 40] = awkward
    x = torch.zeros(len(awkward), 80, dtype=dtype)
    for side, features in enumerate(oracle.pair_indices(40, interleaved)):
        x[side::2, features] = 1
    check(x.to(device), cos.to(device), sin.to(device), interleaved, wanted=(False,) * 3)


@pytest.mark.parametrize("features", [2, 64])
def test_the_result_is_rounded_once(device, features):
    x = torch.ones(features, dtype=torch.bfloat16, device=device)
    cos = torch.full((features // 2,), 1 + 2**-8 + 2**-40, dtype=torch.float64, device=device)
    assert precise.rotary(x, cos, 0 * cos).tolist() == [1.0078125] * features


@pytest.mark.parametrize(
    ("x", "cos", "sin", "message"),
    [
        ((4, 8), (4, 8), (4, 8), r"cos has 8 columns.*cos\[\.\.\., :4\].*cos\[\.\.\., ::2\]"),
        ((4, 8), (4, 4), (4, 3), "sin must have 4 columns like cos, but has 3"),
        ((2, 5, 3, 8), (5, 4), (5, 4), r"cos has shape \(5, 4\).*\(S, 1, pairs\)"),
        ((8,), (4,), (1, 4), r"sin has shape \(1, 4\)"),
        ((8,), (), (), r"cos must have shape \(\.\.\., pairs\)"),
        ((), (1,), (1,), r"x must have shape \(\.\.\., features\)"),
    ],
)
def test_bad_shapes(device, x, cos, sin, message):
    with pytest.raises(RuntimeError, match=f"precise::rotary: {message}"):
        precise.rotary(*(torch.ones(shape, device=device) for shape in (x, cos, sin)))


def test_other_bad_arguments(device):
    x, table = torch.ones(4, device=device), torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match=r"out_dtype must be float16, .*torch.int32"):
        precise.rotary(x, table, table, out_dtype=torch.int32)
    with pytest.raises(RuntimeError, match=r"sin must be on .* but is on meta"):
        precise.rotary(x, table, table.to("meta"))
    with pytest.raises(RuntimeError, match="rotary_backward: x must be a tensor, but got None"):
        torch.ops.precise.rotary_backward(x, None, table, table, False, x.dtype, [True] * 3)
