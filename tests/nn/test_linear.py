"""nn.Linear against torch.nn.Linear in float64."""

import pickle

import pytest
import torch

import precise
from precise.nn import Linear

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64])
def test_values_and_gradients_in_a_cast_model(dtype, bias):
    torch.manual_seed(0)
    stock = torch.nn.Linear(6, 3, bias, dtype=F64)
    torch.manual_seed(0)
    layer = Linear(6, 3, bias).to(dtype)
    torch.testing.assert_close(layer.state_dict(), stock.state_dict(), rtol=0, atol=0)

    x = torch.rand(2, 4, 6).to(dtype)
    with torch.autocast("cpu"):
        y = layer(x)
    expected = stock(x.double())
    y.sum().backward()
    expected.sum().backward()
    assert y.dtype == dtype
    # One rounding of the result; float64 sums of at most 8 terms below 1, in any order.
    atol = 8 * 8 * torch.finfo(F64).eps
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=atol)
    for ours, theirs in zip(layer.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=atol)


def test_the_result_is_rounded_once():
    layer = Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 1 + 2**-8 + 2**-40)
    assert layer.bfloat16()(torch.ones(1, dtype=BF16)).item() == 1 + 2**-7


@pytest.mark.parametrize(("dtype", "expected"), [(F32, F32), (BF16, BF16), (None, F32)])
def test_pinned_to_the_given_dtype(dtype, expected):
    layer = Linear(2, 2, dtype=dtype).half()
    assert precise.pinned(layer) == {"weight": expected, "bias": expected}
    assert layer.weight.dtype == expected


def test_built_on_meta():
    layer = Linear(4, 2, device="meta").half().to_empty(device="cpu")
    torch.manual_seed(0)
    layer.reset_parameters()
    torch.manual_seed(0)
    torch.testing.assert_close(layer.state_dict(), Linear(4, 2).state_dict(), rtol=0, atol=0)


def test_pickle():
    layer = Linear(4, 2)
    data = pickle.dumps(layer, protocol=2)
    assert b"precise.nn\nLinear" in data
    torch.testing.assert_close(pickle.loads(data).half().weight, layer.weight, rtol=0, atol=0)


def test_compile():
    layer, x = Linear(4, 2).bfloat16(), torch.randn(3, 4).to(BF16)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))


def test_a_wrong_dtype():
    with pytest.raises(TypeError, match=r"Linear: dtype must be .* got torch\.complex64"):
        Linear(2, 2, dtype=torch.complex64)
