"""Checking against a reference."""

import math

import pytest
import torch

from precise.testing import gradcheck
from testing.functions import (
    ERRORS,
    SMOOTH,
    check,
    dtypes,
    randn,
    scaled,
)


@dtypes
@pytest.mark.parametrize("name", SMOOTH)
def test_reference_allows_another_order_of_rounding(name, dtype):
    def fused(x):
        return SMOOTH[name](x.double()).to(x.dtype)

    x = randn(20, 31, dtype=dtype)
    assert gradcheck(fused, x, reference=SMOOTH[name])
    assert check(scaled(fused, 1 + ERRORS[dtype]), x, reference=SMOOTH[name]).verdict == "fail"


def test_reference_exposes_both_gradients():
    x = randn(2, 3, dtype=torch.bfloat16)
    report = gradcheck(torch.sin, x, reference=torch.sin)
    (grad_output,), found = report.grad_outputs, report.checks["inputs[0]"]
    assert torch.equal(found.analytic, torch.autograd.grad(x.sin(), x, grad_output)[0].double())
    assert torch.equal(found.expected, grad_output.double() * x.double().cos())


def test_reference_checks_values():
    report = check(lambda x: x.sin() + 1e-3, randn(5), reference=torch.sin)
    assert [mismatch.input for mismatch in report.mismatches] == ["outputs[0]"]


def test_reference_accepts_matching_infinities():
    def mask(x):
        return x.masked_fill(torch.arange(5) > 0, -math.inf)

    assert gradcheck(mask, randn(5), reference=mask)


def test_a_reference_that_has_no_16_bit_kernels():
    def inverse(x):
        return torch.linalg.inv(x.float()).to(x.dtype)

    x = (randn(3, 3) + 3 * torch.eye(3)).bfloat16()
    assert "measured in float32" in str(gradcheck(inverse, x, reference=torch.linalg.inv))


@dtypes
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: x.detach().sum(-1), lambda x: 100 * x.detach().sum(-1)),
        (lambda x: x.argmax(-1), lambda x: x.argmin(-1)),
        (lambda x: x.argmax(), lambda x: x.argmin()),
        (lambda x: x > 0, lambda x: x > 0.25),
    ],
    ids=["detached", "indices", "index", "mask"],
)
def test_outputs_without_a_gradient_are_compared(right, wrong, dtype):
    def with_extra(extra):
        return lambda x: (x.sin(), extra(x))

    x, reference = randn(4, 50, dtype=dtype), with_extra(right)
    assert "outputs[1]" in gradcheck(reference, x, reference=reference).checks
    report = check(with_extra(wrong), x, reference=reference)
    assert [mismatch.input for mismatch in report.mismatches] == ["outputs[1]"]


def test_a_tie_may_be_broken_either_way():
    x = torch.tensor([[2.0, 1.0, 2.0], [0.0, 3.0, 1.0]], requires_grad=True)
    report = gradcheck(
        lambda x: (x.sin(), 2 - x.flip(-1).argmax(-1)),
        x,
        reference=lambda x: (x.sin(), x.argmax(-1)),
    )
    assert report.checks["outputs[1]"].set_aside == 1


def test_a_reference_may_leave_out_an_output_without_a_gradient():
    report = gradcheck(lambda x: (x.sin(), x.argmax()), randn(3), reference=torch.sin)
    assert "outputs[1] is not checked" in str(report)


def test_outputs_in_dicts_are_matched_by_key():
    assert gradcheck(
        lambda x: {"y": x.sin(), "mask": x > 0},
        randn(3),
        reference=lambda x: {"mask": x > 0, "y": x.sin()},
    )
