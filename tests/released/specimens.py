"""The models that are stored for each release."""

from collections import OrderedDict

import torch

import precise


def layers():
    """Every module of `precise.nn`, and pins on torch's own, after a cast to bfloat16.

    Only classes of torch and precise appear, so that a pickle names nothing of the tests.
    """
    frequencies = torch.nn.Parameter(torch.tensor([1.0, 1 / 3], dtype=torch.float64))
    stack = OrderedDict(
        linear=precise.nn.Linear(8, 8),
        srelu=precise.nn.SReLU(8, threshold=(-0.3, 0.4), alpha=(0.2, 0.5)),
        norm=torch.nn.LayerNorm(8),
        once_lazy=precise.nn.LazySReLU(dim=-1),
        plain=torch.nn.Linear(8, 8),
    )
    model = torch.nn.ModuleDict(
        {
            "stack": torch.nn.Sequential(stack),
            "rotary": precise.nn.Rotary(8, base=500.0),
            "learnt_rotary": precise.nn.Rotary(4, interleaved=True, inv_freq=frequencies),
        }
    )
    model.stack(torch.zeros(1, 8))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.rand_like(parameter) / 16
    return precise.pin(model, torch.nn.LayerNorm).to(torch.bfloat16)


class Forward(torch.nn.Module):
    """Runs `layers()`, and so every op."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x, positions):
        x = self.layers.rotary(self.layers.stack(x), positions)
        return precise.cast(self.layers.learnt_rotary(x, positions), torch.float32)
