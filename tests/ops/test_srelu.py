import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import precise
import strategies
from oracle import DTYPES, assert_same_bits

INF, NAN = math.inf, math.nan
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def make_parameters(shape, device, dtype=torch.float32):
    centres = -0.7, 0.6, 0.2, -0.3
    return [(c + 0.3 * torch.randn(shape)).to(device, dtype) for c in centres]


def run(x, parameters, grad, wanted=(True,) * 5, op=precise.srelu):
    """The result and the five gradients."""
    leaves = [
        None if t is None else t.detach().requires_grad_(w)
        for t, w in zip([x, *parameters], wanted, strict=True)
    ]
    y = op(*leaves)
    asked = [t for t in leaves if t is not None and t.requires_grad]
    grads = iter(torch.autograd.grad(y, asked, grad) if asked else ())
    return y, [next(grads) if t is not None and t.requires_grad else None for t in leaves]


def check(x, parameters, grad, wanted=(True,) * 5):
    y, grads = run(x, parameters, grad, wanted)
    assert y.dtype == x.dtype
    oracle.check_srelu(x, parameters, grad, y, grads)
    return y, grads


def assert_same_run(first, second):
    for a, b in zip([first[0], *first[1]], [second[0], *second[1]], strict=True):
        assert_same_bits(a, b)


LAYOUTS = {
    "shared": ((70001,), (1,)),
    "features": ((301, 72), (72,)),
    "few_odd_features": ((5003, 3), (3,)),
    "many_odd_features": ((70, 1031), (1031,)),
    "one_row": ((1, 2500), (2500,)),
    "few_rows": ((3, 1027), (1027,)),
    "planes": ((3, 5, 40, 40), (5, 1, 1)),
    "odd_planes": ((9, 3, 19, 23), (3, 1, 1)),
    "tiny_planes": ((27, 43, 7, 7), (43, 1, 1)),
    "small_planes": ((12, 600, 101), (600, 1)),
    "widest_columns": ((9, 11, 255), (11, 1)),
    "channels_last": ((2, 64, 15, 15), (64, 1, 1)),
    "whole_sample": ((4, 3, 5, 7), (3, 5, 7)),
    "gap": ((4, 6, 5, 7), (6, 1, 7)),
    "large_samples": ((3, 130, 40), (3, 1, 40)),
    "per_sample": ((6, 50, 11), (6, 1, 1)),
}


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_the_oracle(device, dtype, layout):
    shape, parameter_shape = LAYOUTS[layout]
    x, grad = (torch.randn(shape).to(device, dtype) for _ in range(2))
    if layout == "channels_last":
        x, grad = (t.contiguous(memory_format=torch.channels_last) for t in (x, grad))
    parameters = make_parameters(parameter_shape, device)
    y, grads = check(x, parameters, grad)
    assert y.stride() == grads[0].stride() == x.stride()
    assert_same_bits(y, precise.reference.srelu(x, *parameters))
    only_x = run(x, parameters, grad, (True, False, False, False, False))[1][0]
    assert_same_bits(only_x, grads[0])


@pytest.mark.not_emulated
@each_dtype
@pytest.mark.parametrize(
    ("shape", "parameter_shape"), [((260, 9001), (9001,)), ((258, 130, 7, 7), (130, 1, 1))], ids=str
)
def test_many_rows_of_many_columns(device, dtype, shape, parameter_shape):
    """The CPU kernels widen their tiles for this."""
    x, grad = torch.randn(2, *shape).to(device, dtype)
    check(x, make_parameters(parameter_shape, device), grad)


@settings(max_examples=200)
@given(data=st.data())
def test_any_shape_strides_and_dtypes(device, data):
    shape, dtype = data.draw(strategies.shapes()), data.draw(strategies.dtypes)
    x, grad = (data.draw(strategies.tensors(shape, dtype, device)) for _ in range(2))
    common = strategies.broadcast_shapes(shape)
    if data.draw(st.booleans()):
        common = st.just(data.draw(common))
    parameter = st.tuples(common, strategies.dtypes).flatmap(
        lambda a: strategies.tensors(*a, device)
    )
    parameters = [data.draw(parameter | st.none()) for _ in range(4)]
    check(x, parameters, grad, [not data.draw(st.booleans()) for _ in range(5)])


def test_large_samples_with_parameters_of_mixed_shapes(device):
    x, grad = torch.randn(2, 2, 3, 130, 40, device=device)
    shapes = [(2, 3, 1, 40), (40,), (1, 1, 1, 1, 1), (3, 1, 1)]
    check(x, [make_parameters(shape, device)[k] for k, shape in enumerate(shapes)], grad)


def test_each_subset_of_gradients(device):
    x, grad = torch.randn(2, 40, 12, device=device)
    parameters = make_parameters(12, device)
    _, everything = check(x, parameters, grad)
    for mask in itertools.product([False, True], repeat=5):
        grads = torch.ops.precise.srelu_backward(grad, x, *parameters, mask)
        assert tuple(g is not None for g in grads) == mask
        for actual, expected in itertools.compress(zip(grads, everything, strict=True), mask):
            assert_same_bits(actual, expected)


def test_defaults_and_numbers(device):
    x = torch.tensor([-2.0, 0.5, 3.0], dtype=torch.float64, device=device)
    expected = [-0.8 + 0.1 * (-2 + 0.8), 0.5, 0.8 + 0.1 * (3 - 0.8)]
    assert torch.ops.precise.srelu(x).tolist() == expected
    assert precise.srelu(x, -0.8, 0.8, 0.1, 0.1).tolist() == expected
    assert precise.srelu(x, -1, 1, alpha_l=0, alpha_r=np.float32(2)).tolist() == [-1, 0.5, 5]


@each_dtype
@pytest.mark.parametrize(("shape", "parameter_shape"), [((1024,), (1,)), ((64, 16), (16,))])
def test_alignment_changes_no_bit(device, dtype, shape, parameter_shape):
    x, grad = (torch.randn(1025).to(device, dtype)[1:].view(shape) for _ in range(2))
    parameters = make_parameters(parameter_shape, device)
    expected = check(x.clone(), parameters, grad.clone())
    assert_same_run(run(x, parameters, grad.clone()), expected)
    assert_same_run(run(x.clone(), parameters, grad), expected)


def test_channels_last_has_the_values_of_contiguous(device):
    x = torch.randn(2, 64, 50, 50, device=device)
    parameters = make_parameters((64, 1, 1), device)
    y = precise.srelu(x.contiguous(memory_format=torch.channels_last), *parameters)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_same_bits(y, precise.srelu(x, *parameters))


@each_dtype
@pytest.mark.parametrize("parameter_shape", [(1,), (37,)])
def test_stride_zero_gradient(device, dtype, parameter_shape):
    x = torch.randn(50, 37).to(device, dtype)
    parameters = make_parameters(parameter_shape, device)
    grad = torch.full((), 1.5, dtype=dtype, device=device).expand_as(x)
    assert_same_run(run(x, parameters, grad), check(x, parameters, grad.contiguous()))


@pytest.mark.parametrize(
    ("shape", "parameter_shape"),
    [((0, 128), (128,)), ((2, 3, 0), (3, 1)), ((2, 0), (0,)), ((), (1,)), ((3,), (1, 1, 1))],
)
def test_empty_and_zero_dimensional(device, shape, parameter_shape):
    x = torch.full(shape, 2.0, device=device)
    check(x, make_parameters(parameter_shape, device), torch.ones_like(x))


@pytest.mark.parametrize(
    ("shape", "parameter_shape"),
    [((65536, 2, 2), (2, 1)), ((2, 65536, 2), (65536, 1)), ((65536, 2, 2), (65536, 1, 1))],
)
def test_sizes_past_a_grid_dimension(device, shape, parameter_shape):
    x, grad = torch.randn(2, *shape, device=device)
    check(x, make_parameters(parameter_shape, device), grad)


def test_sums_do_not_saturate(device):
    x = torch.full((65536, 1), 2.0, dtype=torch.bfloat16, device=device)
    parameters = [torch.tensor([v], dtype=x.dtype, device=device) for v in (-1, 1, 0.5, 0.5)]
    _, grads = run(x, parameters, torch.ones_like(x))
    assert [g.item() for g in grads[1:]] == [0, 32768, 0, 65536]


@pytest.mark.parametrize("parameter_shape", [(1,), (8,)])
def test_equal_terms_do_not_drift(device, parameter_shape):
    """Equal terms make every rounding of a running sum err the same way."""
    x = torch.full((2**16, 8), 1.7, device=device)
    check(x, make_parameters(parameter_shape, device), torch.full_like(x, 0.1))


def test_the_bounds_hold_up_to_the_end_of_the_documented_range(device):
    parameters = [torch.tensor([v], device=device) for v in (-1.6e38, -1.5e38, 0.5, 1.0)]
    x = torch.tensor([1.5e38, -3e38], device=device)  # x - t is 3e38
    check(x, parameters, torch.ones_like(x))
    x = torch.full((4,), 1.5, device=device)
    parameters = [torch.tensor([v], device=device) for v in (-1.0, 1.0, 0.5, 1.0)]
    check(x, parameters, torch.full_like(x, 8e37))  # the gradients add up to 3.2e38


@each_dtype
def test_special_values(device, dtype):
    x = torch.tensor([NAN, INF, -INF, -0.0, 1] * 9, dtype=dtype, device=device)
    expected = torch.tensor([NAN, INF, -INF, -0.0, 0.75] * 9, dtype=dtype)
    assert_same_bits(precise.srelu(x, -0.5, 0.5, 0.5, 0.5), expected)


@each_dtype
def test_a_nan_parameter_of_any_payload_gives_nan(device, dtype):
    alpha = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32, device=device).view(torch.float32)
    assert precise.srelu(torch.ones(32, 2, dtype=dtype, device=device), alpha_r=alpha).isnan().all()


@each_dtype
@pytest.mark.parametrize("parameter_shape", [(1,), (3,)])
def test_non_finite_values_stay_in_their_piece(device, dtype, parameter_shape):
    def grads(x, grad):
        x, grad = (
            torch.tensor(v, dtype=dtype, device=device)[:, None].repeat(1, 3) for v in (x, grad)
        )
        parameters = [torch.full(parameter_shape, v, device=device) for v in (-1.0, 1.0, 0.5, 0.5)]
        grad_x, *others = run(x, parameters, grad)[1]
        return grad_x[:, 0], [bool(g.isfinite().all()) for g in others]

    assert grads([INF, -2, NAN], [1, 1, 1])[1] == [True, True, True, False]
    for bad in INF, NAN:
        grad_x, finite = grads([2, -2, 0], [1, bad, bad])
        assert grad_x.isfinite().tolist() == [True, False, False]
        assert finite == [False, True, False, True]


@pytest.mark.parametrize(
    ("x", "t_l", "t_r", "slope"),
    [(1, -1, 1, 0.25), (-1, -1, 1, 0.5), (0, 1, -1, 0.25), (0, 0, 0, 0.25)],
)
def test_thresholds_belong_to_the_outer_piece_and_the_right_one_wins(device, x, t_l, t_r, slope):
    x, *parameters = (torch.tensor([float(v)], device=device) for v in (x, t_l, t_r, 0.5, 0.25))
    assert check(x, parameters, torch.ones_like(x))[1][0].item() == slope


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"alpha_l": torch.ones(3)}, r"alpha_l has shape \(3,\).*\(2, 3, 4, 5\).*\(3, 1, 1\)"),
        ({"threshold_r": torch.ones(2, 2, 3, 4, 5)}, "threshold_r has shape .* one element"),
        ({"alpha_r": torch.ones(1, dtype=torch.int64)}, "alpha_r must be float16, .*torch.int64"),
        ({"threshold_l": torch.ones(5).to_sparse()}, "threshold_l must be a plain strided"),
    ],
)
def test_bad_parameters(device, parameters, message):
    parameters = {name: p.to(device) for name, p in parameters.items()}
    with pytest.raises(RuntimeError, match=f"precise::srelu: {message}"):
        precise.srelu(torch.ones(2, 3, 4, 5, device=device), **parameters)


@pytest.mark.parametrize("number", [1e39, -1e39, 10**400])
def test_a_number_beyond_the_arithmetic_is_refused_by_name(device, number):
    x = torch.ones(3, dtype=torch.bfloat16, device=device)
    with pytest.raises(RuntimeError, match=r"srelu: threshold_r must fit torch.float32.*math.inf"):
        precise.srelu(x, 0, number)


def test_large_numbers_that_fit(device):
    x = torch.tensor([-1e38, 1e38], device=device)
    assert_same_bits(precise.srelu(x, -INF, INF), x)
    assert_same_bits(precise.srelu(x.double(), -1e39, 10**39), x.double())


def test_other_bad_arguments(device):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match=r"srelu: x must be float16, .*torch.int32"):
        precise.srelu(x.int())
    with pytest.raises(RuntimeError, match=f"alpha_l must be on {x.device} like x, but is on meta"):
        precise.srelu(x, alpha_l=x.to("meta"))
    backward = torch.ops.precise.srelu_backward
    only_x = [True, False, False, False, False]
    with pytest.raises(RuntimeError, match=r"grad_output must have shape \(3,\), but got \(2,\)"):
        backward(x[:2], x, None, None, None, None, only_x)
    with pytest.raises(RuntimeError, match=r"grad_output must be torch.float32 like x"):
        backward(x.half(), x, None, None, None, None, only_x)
    with pytest.raises(RuntimeError, match="threshold_l must be a tensor, but got None"):
        backward(x, x, None, None, None, None, [True] * 5)
