"""Kinks, jumps, edges and rounding: where finite differences must not be believed."""

import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gradcheck.faults import kernel, srelu
from precise.testing import gradcheck
from testing.functions import (
    ERRORS,
    Tamper,
    check,
    dtypes,
    oracles,
    randn,
    scaled,
)


def test_points_on_and_near_a_threshold():
    near = [0.75, 0.75 + 1e-7, 0.75 - 1e-6, -0.75 - 1e-4, -0.75 + 1e-3]
    x = torch.tensor([*near, -2.0, -0.3, 0.1, 1.5], requires_grad=True)
    report = gradcheck(srelu, x)
    assert report.set_aside == 3
    assert report.checks["inputs[0]"].bound[0, 0] == math.inf


@dtypes
@pytest.mark.parametrize("fn", [F.relu, F.softshrink], ids=["relu", "softshrink"])
def test_a_gradient_that_leaks_through_a_flat_region(fn, dtype):
    x = torch.tensor([-0.25, -0.125, 1.5, 2.25], dtype=dtype, requires_grad=True)
    assert gradcheck(fn, x)
    assert check(kernel(fn, lambda g, x: [g]), x).verdict == "fail"


@dtypes
@pytest.mark.parametrize("size", [9, 400])
@pytest.mark.parametrize("fn", [torch.floor, torch.sign, torch.frac])
def test_jumps(fn, size, dtype):
    assert gradcheck(fn, randn(size, dtype=dtype))


def test_a_sawtooth_much_finer_than_its_input():
    assert gradcheck(torch.frac, 512 * randn(5))


def test_domain_edges_are_set_aside():
    x = torch.tensor([0.0, 0.3, 0.5, 0.9], requires_grad=True)
    assert gradcheck(torch.sqrt, x).set_aside == 1
    # This one raises outside [0, 1].
    assert gradcheck(F.binary_cross_entropy, (x, torch.zeros(4), None, None, None, "none"))


def test_an_output_whose_shape_depends_on_the_values():
    assert gradcheck(lambda x: x[x > 0].sin(), randn(9))


@pytest.mark.parametrize("size", [6, 400])
def test_only_kinks_is_inconclusive(size):
    report = check(F.relu, torch.zeros(size, requires_grad=True))
    assert report.verdict == "inconclusive"
    assert "kink" in str(report)


@pytest.mark.parametrize("factor", [0, 1, 1.2])
def test_a_slope_below_the_rounding_is_inconclusive(factor):
    fn = scaled(lambda x: 200 + x.sin(), factor)
    with pytest.raises(AssertionError, match="inconclusive"):
        gradcheck(fn, randn(8, dtype=torch.bfloat16))


@pytest.mark.parametrize("size", [20, 2000])
def test_16_bit_arithmetic_inside_a_float32_function_is_not_a_failure(size):
    assert check(lambda x: x + x.bfloat16().sin(), randn(size)).verdict != "fail"


def test_a_feature_narrower_than_the_rounding_is_not_a_failure():
    x = torch.tensor([0.0, 1.0, -2.0], dtype=torch.bfloat16, requires_grad=True)
    assert check(lambda x: 4 + x + torch.tanh(200 * x) / 200, x).verdict != "fail"


@oracles
def test_a_gradient_that_cancels_to_rounding_noise(with_reference):
    def fn(x, shift):
        return (x + shift).softmax(0)

    assert gradcheck(fn, (randn(7), randn(seed=1)), reference=fn if with_reference else None)


def test_ignoring_grad_output_is_not_mistaken_for_rounding_noise():
    saturated = torch.tensor(-4.5, requires_grad=True)
    assert not check(lambda x: Tamper.apply(x.erfc(), torch.ones_like), saturated)


@pytest.mark.parametrize("size", [8, 400])
def test_a_nan_from_the_unused_branch_of_where(size):
    with pytest.raises(AssertionError, match="non-finite where the function is smooth"):
        gradcheck(lambda x: torch.where(x > 0, x.sqrt(), x), randn(size))


def test_a_masked_input_is_set_aside():
    x = torch.tensor([0.5, -math.inf, 1.0, -0.3], requires_grad=True)
    assert gradcheck(lambda x: x.softmax(0), x).set_aside == 1


def conv_and_norm(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4)).to(dtype)


@pytest.mark.parametrize("seed", range(2))
def test_a_bias_before_a_batch_norm_has_a_zero_gradient(seed):
    report = gradcheck(conv_and_norm(seed), randn(2, 2, 8, 8, seed=seed))
    assert report.checks["0.bias"].resolution == 0


@dtypes
def test_only_rounding_passes_for_a_zero_gradient(dtype):
    (conv, norm), x = conv_and_norm(0, dtype), randn(2, 2, 8, 8, dtype=dtype).detach()

    def fn(bias):
        return norm(F.conv2d(x, conv.weight, bias))

    assert gradcheck(fn, conv.bias)
    leaks = check(lambda bias: fn(bias) + (bias - bias.detach())[:, None, None] / 4, conv.bias)
    assert leaks.verdict == "fail"


@pytest.mark.parametrize(
    ("dtype", "start"), [(torch.bfloat16, -2.953125), (torch.float16, -3.7), (torch.float32, -5.2)]
)
def test_a_factor_that_has_nearly_cancelled_is_not_a_failure(dtype, start):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    for k in range(8):  # In bfloat16, -2.859375 is among them.
        x = torch.tensor([start + k / 32], dtype=dtype, requires_grad=True)
        assert check(gelu, x).verdict != "fail"


def straight_through(x):
    return x + (x.round() - x).detach()


@pytest.mark.parametrize("size", [12, 400])
@pytest.mark.parametrize(
    ("fn", "spread", "dtype"),
    [
        (straight_through, 90, torch.float32),
        (straight_through, 900, torch.float32),
        (straight_through, 90000, torch.float64),
        (straight_through, 3, torch.float16),
        (lambda x: straight_through(x).sum(), 90, torch.float32),
        (lambda x: straight_through(x) + x, 90, torch.float32),
        (lambda x: straight_through(127 * x) / 127, 1, torch.float32),
    ],
)
def test_a_straight_through_estimator_needs_a_reference(fn, spread, dtype, size):
    x = spread * randn(size, dtype=dtype)
    assert not check(fn, x)
    assert gradcheck(fn, x, reference=fn)


def test_the_report_names_a_staircase():
    assert "staircase" in str(check(straight_through, 90 * randn(12)))


@pytest.mark.parametrize("fn", [lambda x: x.half().float(), lambda x: (x + 100) - 100])
def test_the_stairs_of_rounding_have_their_trend_for_a_slope(fn):
    assert gradcheck(fn, randn(12))
    assert not check(scaled(fn, 0), randn(12))


def test_fine_stairs_of_the_functions_own_have_no_slope():
    x = torch.tensor(5.09375, requires_grad=True)
    assert gradcheck(lambda x: x.round(decimals=3), x)
    # Here bfloat16 is coarser than the stairs, and the function looks like the identity.
    assert check(lambda x: x.round(decimals=3), x.bfloat16()).verdict == "inconclusive"
    assert check(scaled(torch.clone, 0), x.bfloat16()).verdict == "fail"


def test_a_few_infinite_outputs_are_left_out():
    def masked(x):
        return x.sin().masked_fill(torch.arange(5) == 2, -math.inf)

    assert "the 1 infinite values" in str(gradcheck(masked, randn(5)))
    assert check(scaled(masked, 1.01), randn(5)).verdict == "fail"


@pytest.mark.parametrize(
    ("fn", "x", "dtype"),
    [
        (torch.acos, -0.6133, torch.bfloat16),
        (F.softsign, 1.5078, torch.bfloat16),
        (torch.rsqrt, 6.7617, torch.float16),
        (torch.amax, [8.890625, 8.7], torch.float16),
    ],
)
def test_a_slope_that_curvature_or_a_near_kink_blurs_is_resolved_along_a_path(fn, x, dtype):
    x = torch.tensor(x, dtype=dtype, requires_grad=True)
    assert gradcheck(fn, x)
    for sign in (1, -1):
        assert not check(scaled(fn, 1 + sign * ERRORS[dtype]), x)
