"""The package's own ops, put through its gradient checker."""

import pytest
import torch

import precise
from testing.functions import outer_dtypes


def leaves(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]


def arguments(name, dtype, parameter_dtype, rows):
    (x,) = leaves(dtype, (rows, 4))
    if name == "srelu":
        values = (-0.5, 0.625, 0.25, -0.5)
        return x, *(torch.full((4,), v, dtype=parameter_dtype, requires_grad=True) for v in values)
    if name == "rotary":
        return x, *leaves(parameter_dtype, (2,), (rows, 2))
    if name == "linear":
        return x, *leaves(parameter_dtype, (3, 4), (3,))
    if name == "rms_norm":
        return x, *leaves(parameter_dtype, (4,)), 1e-5
    return leaves(parameter_dtype, (rows, 4))[0], dtype


@outer_dtypes
@pytest.mark.parametrize("name", ["srelu", "rotary", "linear", "rms_norm", "cast"])
class TestOps:
    @pytest.mark.parametrize("rows", [5, 70], ids=["jacobian", "probes"])
    def test_against_finite_differences(self, name, dtype, rows):
        assert precise.testing.gradcheck(
            getattr(precise, name), arguments(name, dtype, dtype, rows)
        )

    def test_double_backward_against_finite_differences(self, name, dtype):
        inputs = arguments(name, dtype, torch.float32, 3)
        assert precise.testing.gradcheck(getattr(precise, name), inputs, order=2)

    @pytest.mark.parametrize("parameter_dtype", [torch.float32, torch.float64], ids=str)
    def test_against_the_reference(self, name, dtype, parameter_dtype):
        inputs = arguments(name, dtype, parameter_dtype, 300)
        reference = getattr(precise.reference, name)
        assert precise.testing.gradcheck(
            getattr(precise, name), inputs, reference=reference, order=2
        )


@outer_dtypes
@pytest.mark.parametrize("reference", [None, precise.reference.srelu])
def test_the_srelu_module(reference, dtype):
    report = precise.testing.gradcheck(
        precise.nn.SReLU(4), leaves(dtype, (12, 4)), reference=reference
    )
    assert {"threshold_l", "threshold_r", "alpha_l", "alpha_r"} < set(report.checks)
