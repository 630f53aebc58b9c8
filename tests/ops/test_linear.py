import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import precise
import strategies
from oracle import exact


def check(x, weight, bias, grad, wanted=(True,) * 3):
    operands = [x, weight] if bias is None else [x, weight, bias]
    leaves = [t.detach().requires_grad_(w) for t, w in zip(operands, wanted, strict=False)]
    wide = oracle.arithmetic_dtype(grad.dtype, *(t.dtype for t in operands))
    y = precise.linear(*leaves, out_dtype=grad.dtype)
    assert y.dtype == grad.dtype
    oracle.check_product(y, exact(x), exact(weight).T, wide, 0 if bias is None else exact(bias))
    if y.requires_grad:
        y.backward(grad)
    rows = math.prod(x.shape[:-1])
    columns = exact(grad).reshape(rows, len(weight)).T
    factors = [
        (exact(grad), exact(weight)),
        (columns, exact(x).reshape(rows, x.shape[-1])),
        (columns, np.ones(rows)),
    ]
    for leaf, (a, b) in zip(leaves, factors, strict=False):
        if leaf.requires_grad:
            oracle.check_product(leaf.grad, a, b, wide)


@given(data=st.data())
def test_any_shape_strides_and_dtypes(device, data):
    leading = data.draw(strategies.shapes(max_rank=3, max_size=100))
    inputs, outputs = data.draw(strategies.shapes(2, 2, max_size=600))
    x, weight, bias, grad = (
        data.draw(strategies.tensors(shape, data.draw(strategies.dtypes), device))
        for shape in [(*leading, inputs), (outputs, inputs), (outputs,), (*leading, outputs)]
    )
    bias = data.draw(st.sampled_from([bias, None]))
    check(x, weight, bias, grad, [not data.draw(st.booleans()) for _ in range(3)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("leading", "outputs"),
    [
        pytest.param((70001,), 9, marks=pytest.mark.not_emulated),
        ((9001,), 9),
        ((3, 5003), 3),
        ((1201, 7), 1),
    ],
)
def test_several_slabs_of_a_transposed_input(device, leading, outputs, dtype):
    x = torch.randn(*reversed(leading), 120).to(device, dtype).transpose(0, -2)
    layer = torch.nn.Linear(120, outputs, device=device, dtype=torch.float64)
    check(x, layer.weight, layer.bias, torch.randn(*leading, outputs).to(device, dtype))


def test_result_and_gradient_are_rounded_once(device):
    x = torch.ones(1, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight = torch.tensor([[1 + 2**-8 + 2**-40]], dtype=torch.float64, device=device)
    y = precise.linear(x, weight)
    y.backward()
    assert y.item() == x.grad.item() == precise.reference.linear(x, weight).item() == 1.0078125


@pytest.mark.parametrize(
    ("x", "weight", "bias", "message"),
    [
        ((2, 3), (4, 5), (4,), r"x must have shape \(\.\.\., 5\) .* but got \(2, 3\)"),
        ((), (4, 5), (4,), r"x must have shape \(\.\.\., 5\) .* but got \(\)"),
        ((5,), (5,), (1,), r"weight must have shape \(out_features, in_features\)"),
        ((5,), (4, 5), (5,), r"bias must have shape \(4,\), but got \(5,\)"),
    ],
)
def test_bad_shapes(device, x, weight, bias, message):
    with pytest.raises(RuntimeError, match=f"precise::linear: {message}"):
        precise.linear(*(torch.ones(shape, device=device) for shape in (x, weight, bias)))
