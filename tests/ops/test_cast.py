import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import precise
import strategies
from oracle import DTYPES, assert_same_bits
from samples import OTHER_DEVICE

NARROW = [torch.float16, torch.bfloat16]


def composite_cast(x, dtype):
    """What devices without a kernel run."""
    return torch.ops.precise.cast.default.redispatch(OTHER_DEVICE, x, dtype)


@pytest.mark.parametrize("cast", [precise.cast, precise.reference.cast, composite_cast])
@pytest.mark.parametrize("source", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_both_sides_of_every_midpoint(device, dtype, source, cast):
    """The expected bits follow from counting: neighbours differ by one in the last place."""
    table = oracle.magnitudes(dtype)
    midpoints = torch.from_numpy((table[:-1] + table[1:]) / 2).to(source)
    for i in [0, 1, len(midpoints) // 2, len(midpoints) - 1]:
        assert 2 * Fraction(midpoints[i].item()) == Fraction(table[i]) + Fraction(table[i + 1])
    below = torch.arange(len(midpoints), dtype=torch.int16)
    x = torch.cat(
        [midpoints.nextafter(0 * midpoints), midpoints, midpoints.nextafter(2 * midpoints)]
    )
    expected = torch.cat([below, below + below % 2, below + 1]).view(dtype)
    assert_same_bits(cast(torch.cat([x, -x]).to(device), dtype), torch.cat([expected, -expected]))


def test_values_that_rounding_twice_gets_wrong(device):
    x = torch.tensor([1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40], dtype=torch.float64, device=device)
    assert precise.cast(x[0], torch.bfloat16).item() == 1.0078125
    assert precise.cast(x[1], torch.float16).item() == 1.0009765625


@pytest.mark.parametrize("target", DTYPES, ids=str)
@pytest.mark.parametrize("source", DTYPES, ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_any_bit_pattern(device, source, target, offset):
    special = [0.0, -0.0, math.inf, -math.inf, math.nan, 5e-324, -1e-60, 1e60]
    noise = torch.randint(256, (4099 * source.itemsize,), dtype=torch.uint8).view(source)
    extreme_nans = torch.full((source.itemsize,), 255, dtype=torch.uint8).view(source)
    x = torch.cat([noise, extreme_nans, torch.tensor(special, dtype=torch.float64).to(source)])
    x = x.to(device)[offset:]
    with np.errstate(invalid="ignore"):
        expected = oracle.round_once(oracle.exact(x), target)
    assert_same_bits(precise.cast(x, target), expected)
    assert_same_bits(precise.reference.cast(x, target), expected)


@given(data=st.data())
def test_any_shape_strides_and_dtypes(device, data):
    shape, source, target = data.draw(
        st.tuples(strategies.shapes(), strategies.dtypes, strategies.dtypes)
    )
    x = data.draw(strategies.tensors(shape, source, device)).requires_grad_()
    grad = data.draw(strategies.tensors(shape, target, device))
    y = precise.cast(x, target)
    assert y.stride() == torch.empty_like(x).stride()
    assert_same_bits(y, oracle.round_once(oracle.exact(x), target))
    assert_same_bits(
        torch.autograd.grad(y, x, grad)[0], oracle.round_once(oracle.exact(grad), source)
    )


def test_the_gradient_is_rounded_once(device):
    x = torch.ones(1, dtype=torch.bfloat16, device=device, requires_grad=True)
    (precise.cast(x, torch.float64) * (1 + 2**-8 + 2**-40)).sum().backward()
    assert x.grad.item() == 1.0078125


def test_bad_arguments(device):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match=r"precise::cast: dtype must be float16, .*torch.int8"):
        precise.cast(x, torch.int8)
    with pytest.raises(RuntimeError, match=r"precise::cast: x must be float16, .*torch.complex64"):
        precise.cast(x.cfloat(), torch.float16)
