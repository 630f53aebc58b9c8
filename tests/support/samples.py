"""One small call of each op in each of its forms, for the tests that all ops share."""

from dataclasses import dataclass, field

import pytest
import torch

import precise


@dataclass(frozen=True)
class Sample:
    name: str
    shapes: tuple
    options: dict = field(default_factory=dict)

    @property
    def op(self):
        return getattr(torch.ops.precise, self.name).default

    def __call__(self, *tensors):
        return getattr(precise, self.name)(*tensors, **self.options)

    def reference(self, *tensors):
        return getattr(precise.reference, self.name)(*tensors, **self.options)

    def tensors(self, device, x_dtype=torch.float64, dtype=torch.float64, rows=None):
        """Leaves that require grad. `rows` replaces the first size of x."""
        x_shape, *others = self.shapes
        x = torch.randn(rows or x_shape[0], *x_shape[1:]).to(device, x_dtype)
        return [
            t.requires_grad_()
            for t in [x, *(torch.randn(s, dtype=dtype, device=device) for s in others)]
        ]


SAMPLES = {
    "srelu_defaults": Sample("srelu", ((3, 4),)),
    "srelu_channels": Sample("srelu", ((2, 3, 4), *[(3, 1)] * 4)),
    "srelu_mixed": Sample("srelu", ((2, 3, 2), (1, 1, 1, 1), (2,), (3, 1), ())),
    "rotary_halves": Sample("rotary", ((2, 3, 4), (3, 2), (3, 2))),
    "rotary_partial": Sample("rotary", ((2, 3, 5), (2,), (3, 2)), {"interleaved": True}),
    "linear": Sample("linear", ((2, 2, 3), (4, 3), (4,))),
    "linear_no_bias": Sample("linear", ((2, 3), (2, 3))),
    "rms_norm": Sample("rms_norm", ((2, 2, 3), (3,)), {"eps": 0.125}),
    "rms_norm_no_weight": Sample("rms_norm", ((2, 4),)),
    "cast": Sample("cast", ((2, 3),), {"dtype": torch.float64}),
}

# Redispatching to a device that has no kernels of ours runs the formula in ATen ops.
OTHER_DEVICE = torch.DispatchKeySet(torch.DispatchKey.XPU)

each_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def value_and_grads(function, tensors):
    y = function(*tensors)
    weights = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, tensors, weights)]
