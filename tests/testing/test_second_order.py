"""Checking the double backward."""

import torch

from benchmarks.gradcheck.faults import kernel
from precise.testing import gradcheck
from testing.functions import (
    check,
    dtypes,
    oracles,
    randn,
    scaled,
)


@dtypes
@oracles
def test_order_2(with_reference, dtype):
    x, options = randn(6, dtype=dtype), {"reference": torch.sin if with_reference else None}
    right = gradcheck(kernel(torch.sin, lambda g, x: [g * x.cos()]), x, order=2, **options)
    assert {"inputs[0]", "inputs[0] (order 2)", "grad_outputs[0] (order 2)"} <= set(right.checks)
    for backward in (
        lambda g, x: [g * x.detach().cos()],
        lambda g, x: [g * scaled(torch.cos, 1.3)(x)],
    ):
        wrong = kernel(torch.sin, backward)
        assert gradcheck(wrong, x, **options)
        report = check(wrong, x, order=2, **options)
        assert [mismatch.input for mismatch in report.mismatches] == ["inputs[0] (order 2)"]


def test_order_2_of_a_linear_function():
    assert gradcheck(lambda x: 3 * x, randn(4), order=2)
