"""Shared by the audit's tests."""

import torch
from torch import nn

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Fn(nn.Module):
    """A module whose forward is `fn(self, ...)`. Plain tensors among `members` become buffers."""

    def __init__(self, fn, **members):
        super().__init__()
        self.fn = fn
        for name, member in members.items():
            setattr(self, name, nn.Buffer(member) if type(member) is torch.Tensor else member)

    def forward(self, *args, **kwargs):
        return self.fn(self, *args, **kwargs)


def codes(report):
    return [(finding.code, finding.where) for finding in report.findings]


def row(report, name):
    return next(row for row in report.modules if row.name == name)


def relative_error(actual, exact):
    return ((actual.to(exact.dtype) - exact).norm() / exact.norm()).item()
