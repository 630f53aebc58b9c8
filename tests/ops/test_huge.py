"""More than 2^31 elements. These take about 17 GB."""

import pytest
import torch

import precise

pytestmark = [pytest.mark.slow, pytest.mark.not_emulated]

SIZE = 2**31 + 4096


def huge(device, width):
    """Zeros, but for a last 4096 elements of 2."""
    x = torch.zeros(SIZE, dtype=torch.bfloat16, device=device)
    x[-4096:] = 2
    return x.view(-1, width)


@pytest.mark.parametrize("parameter_shape", [(1,), (64,)])
def test_srelu(device, parameter_shape):
    x = huge(device, 64)
    parameters = [torch.full(parameter_shape, v, device=device) for v in (-1.0, 1.0, 0.25, 0.5)]
    assert precise.srelu(x, *parameters).view(-1)[-4097:].tolist() == [0] + [1.5] * 4096
    grad_x, *grads = torch.ops.precise.srelu_backward(x, x, *parameters, [True] * 5)
    assert grad_x.view(-1)[-4097:].tolist() == [0] + [1] * 4096
    assert [g.sum().item() for g in grads] == [0, 4096, 0, 8192]


def test_rotary(device):
    x = huge(device, 64)
    cos, sin = (torch.full((32,), v, dtype=torch.float64, device=device) for v in (0.5, 0.25))
    assert precise.rotary(x, cos, sin)[-1].tolist() == [0.5] * 32 + [1.5] * 32
    grad_x, grad_cos, _ = torch.ops.precise.rotary_backward(
        x, x, cos, sin, False, x.dtype, [True] * 3
    )
    assert grad_x[-1].tolist() == [1.5] * 32 + [0.5] * 32
    assert grad_cos.tolist() == [512] * 32


def test_rms_norm(device):
    x, weight = huge(device, 64), torch.full((64,), 3.0, device=device)
    assert precise.rms_norm(x, weight, 12)[-65:, 0].tolist() == [0] + [1.5] * 64
    grad_x, grad_weight = torch.ops.precise.rms_norm_backward(x, x, weight, 12, [True] * 2)
    assert grad_x[-65:, 0].tolist() == [0] + [1.125] * 64
    assert grad_weight.tolist() == [64] * 64


def test_linear_with_a_huge_weight(device):
    weight = huge(device, 64)
    y = precise.linear(weight[-1], weight, out_dtype=torch.float32)
    assert y[-65:].tolist() == [0] + [256] * 64


def test_cast_and_linear(device):
    x = huge(device, 64)
    assert precise.cast(x, torch.float16).view(-1)[-4097:].tolist() == [0] + [2] * 4096
    weight = torch.ones(1, 64, dtype=torch.float64, device=device)
    assert precise.linear(x, weight)[-65:, 0].tolist() == [0] + [128] * 64
