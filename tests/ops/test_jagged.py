"""Jagged nested tensors give what their sequences give one by one."""

import functools

import pytest
import torch

import precise
from oracle import assert_same_bits

LENGTHS = [3, 0, 1, 4]


def eighths(*shape):
    """Few enough bits that sums over sequences are exact, in any order."""
    return (torch.randint(-16, 17, shape) / 8).requires_grad_()


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, lengths=None, offsets=offsets())


@functools.cache
def offsets():
    return torch.tensor([0, *LENGTHS]).cumsum(0)


CALLS = {
    "srelu_defaults": (precise.srelu, []),
    "srelu_numbers": (lambda x: precise.srelu(x, -0.5, 0.25, 2, 0.5), []),
    "srelu_parameters": (precise.srelu, [(6,), (2, 1), (1, 1, 1, 6), ()]),
    "rotary": (precise.rotary, [(3,), (2, 3)]),
    "linear": (precise.linear, [(5, 6), (5,)]),
    "rms_norm": (precise.rms_norm, [(6,)]),
    "cast": (lambda x: precise.cast(x, torch.bfloat16), []),
}


@pytest.mark.parametrize(("function", "shapes"), CALLS.values(), ids=CALLS)
def test_values_and_gradients(function, shapes):
    values, operands = eighths(sum(LENGTHS), 2, 6), [eighths(*shape) for shape in shapes]
    x = jagged(values)
    y, expected = function(x, *operands), function(values[None], *operands)[0]
    assert y.shape[:2] == x.shape[:2]  # the same ragged size, so `x + y` may follow
    assert_same_bits(y.values(), expected)
    grad = eighths(*expected.shape).to(expected.dtype)
    torch.testing.assert_close(
        torch.autograd.grad(y.values(), [values, *operands], grad),
        torch.autograd.grad(expected, [values, *operands], grad),
        rtol=0,
        atol=0,
    )


def test_heads_before_the_ragged_dimension():
    values, alpha = eighths(sum(LENGTHS), 2, 6), eighths(2, 1, 1)
    y = precise.srelu(jagged(values).transpose(1, 2), alpha_r=alpha)
    for actual, sequence in zip(y.unbind(), values.split(LENGTHS), strict=True):
        assert_same_bits(actual, precise.srelu(sequence.transpose(0, 1), alpha_r=alpha))


def test_jagged_tables_give_each_token_its_position():
    tensors = [eighths(sum(LENGTHS), *shape) for shape in [(2, 6), (1, 3), (1, 3)]]
    y, expected = precise.rotary(*map(jagged, tensors)).values(), precise.rotary(*tensors)
    assert_same_bits(y, expected)
    grads = (torch.autograd.grad(result.sum(), tensors) for result in (y, expected))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_what_lies_between_the_sequences_reaches_no_gradient():
    padded, alpha = torch.full((2, 4, 3), torch.inf), torch.ones(3, requires_grad=True)
    padded[0, 1:3], padded[1, :1] = 2, 3
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 1])
    x = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    y = precise.srelu(x, threshold_r=1, alpha_r=alpha)
    y.backward(torch.ones_like(y))
    assert alpha.grad.tolist() == [2 * (2 - 1) + (3 - 1)] * 3


def test_the_module_under_autocast_and_compiled():
    layer, values = precise.nn.SReLU(6), eighths(sum(LENGTHS), 6)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu"):
        expected = layer(values)
        for function in layer, compiled:
            assert_same_bits(function(jagged(values.detach())).values(), expected)


@pytest.mark.parametrize("shape", [(sum(LENGTHS), 6), (len(LENGTHS), 1, 6)], ids=str)
def test_a_plain_parameter_cannot_vary_by_position_or_sequence(shape):
    with pytest.raises(RuntimeError, match=r"srelu: alpha_l has shape .* same for every sequence"):
        precise.srelu(jagged(eighths(sum(LENGTHS), 6)), alpha_l=torch.ones(shape))


def test_other_bad_arguments():
    values = eighths(sum(LENGTHS), 6)
    x, other = jagged(values), torch.nested.nested_tensor_from_jagged(values, offsets().clone())
    with pytest.raises(RuntimeError, match=r"srelu: alpha_l has shape .* with the same offsets"):
        precise.srelu(x, alpha_l=other)
    with pytest.raises(RuntimeError, match="srelu: threshold_l may be jagged only if x is"):
        precise.srelu(values, x)
    with pytest.raises(
        RuntimeError, match=r"linear: x has shape .* dimension 2 must not be ragged"
    ):
        precise.linear(x.transpose(1, 2), torch.ones(2, sum(LENGTHS)))
