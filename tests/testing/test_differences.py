"""Checking against finite differences, on smooth functions of every size."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gradcheck.faults import FAULTS, SHARED_TERMS, kernel, srelu
from precise.testing import gradcheck
from testing.functions import (
    ERRORS,
    SMOOTH,
    Tamper,
    check,
    dtypes,
    oracles,
    outer_dtypes,
    randn,
    scaled,
    tampered,
    zero_at,
)


@outer_dtypes
@pytest.mark.parametrize("shape", [(3, 5), (20, 31)], ids=["jacobian", "probes"])
@pytest.mark.parametrize("name", SMOOTH)
def test_right_passes_and_scaled_fails(name, shape, dtype):
    x = randn(*shape, dtype=dtype)
    assert gradcheck(SMOOTH[name], x).resolution <= ERRORS[dtype]
    assert check(scaled(SMOOTH[name], 1 + ERRORS[dtype]), x).verdict == "fail"


def test_float64():
    x = randn(7, dtype=torch.float64)
    assert gradcheck(torch.tanh, x)
    assert check(scaled(torch.tanh, 1.0001), x).verdict == "fail"


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    fn=st.sampled_from([torch.sin, torch.tanh, F.gelu, F.relu, torch.frac, torch.erfc, srelu]),
    dtype=st.sampled_from(list(ERRORS)),
    exponent=st.integers(-12, 10),
    offset=st.sampled_from([0.0, 1.0, 100.0]),
    seed=st.integers(0, 1000),
)
def test_verdicts_are_never_wrong_at_any_scale(fn, dtype, exponent, offset, seed):
    x = (randn(5, seed=seed) * 2.0**exponent).detach().to(dtype).requires_grad_()

    def shifted(x):
        return fn(x) + offset

    report = check(shifted, x)
    assert report.verdict != "fail", report
    if report and report.resolution > 0:
        assert not check(scaled(shifted, 1 + 1.5 * ERRORS[dtype]), x)


@dtypes
def test_bounds_cover_the_true_jacobian(dtype):
    x = randn(12, dtype=dtype)
    found = gradcheck(lambda x: x.softmax(0), x).checks["inputs[0]"]
    exact = torch.func.jacrev(lambda x: x.softmax(0))(x.detach().double())
    assert found.method == "jacobian"
    assert found.bound.isfinite().all()
    assert ((found.expected - exact).abs() <= found.bound).all()


def test_the_stated_resolution_is_real():
    x = randn(9, dtype=torch.float16)
    resolution = gradcheck(torch.exp, x).resolution
    assert not check(scaled(torch.exp, 1 + 1.1 * resolution), x)


def test_bfloat16_mm():
    a = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.bfloat16, requires_grad=True)
    assert gradcheck(torch.mm, (a, a))
    assert gradcheck(lambda a: a @ a, a)
    assert check(scaled(lambda a: a @ a, 2), a).verdict == "fail"


def test_catches_what_loosened_stock_tolerances_pass():
    wrong, x = scaled(torch.sin, 1.01), randn(8)
    with pytest.warns(UserWarning, match="double precision"):
        assert torch.autograd.gradcheck(wrong, x, eps=1e-2, atol=1e-2, rtol=1e-2)
    assert check(wrong, x).verdict == "fail"


@outer_dtypes
@oracles
@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults(name, with_reference, dtype):
    fault = FAULTS[name]
    inputs = fault.inputs((3, 4), dtype)
    reference = fault.forward if with_reference else None
    assert gradcheck(kernel(fault.forward, fault.right), inputs, reference=reference)
    assert check(kernel(fault.forward, fault.wrong), inputs, reference=reference).verdict == "fail"


@outer_dtypes
@pytest.mark.parametrize("index", [0, 1234, -1])
def test_one_wrong_element_of_a_large_input_is_located(index, dtype):
    x = randn(5000, dtype=dtype).detach().index_fill(0, torch.tensor(index), 0.9).requires_grad_()
    (mismatch,) = check(tampered(torch.sin, zero_at(index)), x).mismatches
    assert mismatch.index == (index % 5000,)


def test_one_wrong_row_of_a_large_product_is_located():
    weight = randn(16, 8, seed=1).detach()
    wrong = tampered(lambda x: x @ weight, lambda g: g * (1 + (torch.arange(300) == 77))[:, None])
    (mismatch,) = check(wrong, randn(300, 16)).mismatches
    assert mismatch.index[0] == 77


@pytest.mark.slow
def test_a_million_elements_take_at_most_500_calls():
    dtype = torch.float16  # The gradient, 1e-6, is subnormal as well.
    x, calls = randn(10**6, dtype=dtype), []

    def mean(x):
        calls.append(x.dtype)
        return x.mean()

    report = check(scaled(mean, 1 + ERRORS[dtype]), x)
    assert report.verdict == "fail"
    assert report.calls == len(calls) <= 500
    assert set(calls) == {dtype}


def test_five_large_inputs_share_the_500_calls():
    inputs = [randn(2**14, seed=seed) for seed in range(5)]
    assert gradcheck(lambda *xs: sum(x.sin().sum() for x in xs), inputs).calls <= 500


@dtypes
@pytest.mark.parametrize("fn", [torch.sin, lambda x: x.cos().sum()], ids=["sin", "sum"])
def test_an_all_zero_backward_on_1000_elements(fn, dtype):
    assert check(scaled(fn, 0), randn(1000, dtype=dtype)).verdict == "fail"


@oracles
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(1, 5))]
)
@pytest.mark.parametrize("name", SHARED_TERMS)
def test_a_dropped_term_that_576_elements_share(name, seed, with_reference):
    fault = SHARED_TERMS[name]
    inputs = fault.inputs((8, 576), torch.bfloat16, seed)
    reference = fault.forward if with_reference else None
    assert gradcheck(kernel(fault.forward, fault.right), inputs, reference=reference)
    assert check(kernel(fault.forward, fault.wrong), inputs, reference=reference).verdict == "fail"


def sum_of_sines(*xs):
    return sum(x.sin().sum() for x in xs)


def test_ten_times_the_inputs_take_no_more_calls():
    few, many = (gradcheck(sum_of_sines, [randn(3, seed=k) for k in range(n)]) for n in (6, 60))
    assert many.calls <= few.calls
    assert len(many.checks) == 60


@pytest.mark.parametrize("fault", [lambda g: 1.01 * g, zero_at(-1), lambda g: g.flip(0)])
@pytest.mark.parametrize("gain", [1, 1e-3])
def test_one_wrong_gradient_among_many_is_named(fault, gain):
    def fn(*xs):
        xs = [*xs[:13], gain * Tamper.apply(xs[13], fault), *xs[14:]]
        return torch.stack(xs).sum(0).sin()

    report = check(fn, [randn(3, seed=k) / 4 for k in range(20)])
    assert [name for name, found in report.checks.items() if found.verdict != "pass"] == [
        "inputs[13]"
    ]


def test_many_inputs_that_are_not_used():
    report = gradcheck(lambda *xs: xs[0].sin(), [randn(2, seed=k) for k in range(40)])
    assert [found.resolution == 0 for found in report.checks.values()] == [False] + [True] * 39
    assert report.calls < 300
