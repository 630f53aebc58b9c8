"""Parameters, seeded gradients and comparisons for the tests of the optimizers."""

import io

import torch
from torch import nn

import precise

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def weights(dtypes, shape=(6, 5), device="cpu"):
    """A module with one parameter of each dtype. Every call gives the same bfloat16 values."""
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(shape, generator=generator).bfloat16() for _ in dtypes)
    return nn.ParameterList(v.to(device, dtype) for v, dtype in zip(values, dtypes, strict=True))


def set_grads(model, step):
    """Gradients that depend on `step` alone, and that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(step)
    for param in model.parameters():
        grad = torch.randint(-100, 128, param.shape, generator=generator) / 128
        param.grad = grad.to(param.device, param.grad_dtype or param.dtype)


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        set_grads(model, step)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def everything(model, optimizer):
    """A copy of all that a step changes."""
    return saved([precise.optim.wide_state_dict(model, optimizer), optimizer.state_dict()["state"]])


def saved(value):
    """`value` after a trip through a file."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
