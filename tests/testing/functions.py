"""Functions whose backward is right or wrong by construction."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gradcheck.faults import srelu
from precise.testing import gradcheck

ERRORS = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}


dtypes = pytest.mark.parametrize("dtype", ERRORS, ids=str)


# For the costly tests. Float16 lies between the other two, in precision and in what is asked of it.
DTYPES = [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow), torch.bfloat16]
outer_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


oracles = pytest.mark.parametrize("with_reference", [False, True], ids=["differences", "reference"])


def randn(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def check(fn, inputs, **options):
    return gradcheck(fn, inputs, raise_exception=False, **options)


class Tamper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.fault(grad), None


def tampered(fn, fault):
    return lambda x, *rest: fn(Tamper.apply(x, fault), *rest)


def scaled(fn, factor):
    return tampered(fn, lambda grad: grad * factor)


def zero_at(index):
    def fault(grad):
        grad = grad.clone()
        grad[index] = 0
        return grad

    return fault


SMOOTH = {
    "sin": torch.sin,
    "srelu": srelu,
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "var": torch.var,
    "gram": lambda x: x @ x.T,
    "log": lambda x: x.abs().log(),
    "cancellation": lambda x: ((x + 8) - 8) * 0.3,
}


class Scale(torch.nn.Module):
    def __init__(self, detach):
        super().__init__()
        self.detach = detach
        self.gain = torch.nn.Parameter(torch.tensor([0.5, -2.0, 1.25]))
        self.unused = torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * (self.gain.detach() if self.detach else self.gain)
