"""`precise.testing.gradcheck` on small kernels with one mistake planted in each backward.

    python benchmarks.gradcheck.faults.py [--million | --many]

Like real kernels, these compute in float32 and round their results once.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from precise.testing import gradcheck

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SHAPES = ((6, 10), (257, 257))

Backward = Callable[..., Sequence[Tensor]]


def kernel(forward: Callable[..., Tensor], backward: Backward) -> Callable[..., Tensor]:
    """A Function from `forward(*inputs)` and `backward(grad, *inputs)`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            ctx.save_for_backward(*inputs)
            return forward(*(x.float() for x in inputs)).to(inputs[0].dtype)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            inputs = ctx.saved_tensors
            found = backward(grad.float(), *(x.float() for x in inputs))
            return tuple(g.to(x.dtype) for g, x in zip(found, inputs, strict=True))

    return Kernel.apply


@dataclass(frozen=True)
class Planted:
    forward: Callable[..., Tensor]
    right: Backward
    wrong: Backward
    # The shapes of the inputs, given that of the first.
    shapes: Callable[[tuple[int, int]], Sequence[tuple[int, ...]]] = lambda shape: [shape]

    def inputs(self, shape: tuple[int, int], dtype: torch.dtype, seed: int = 0) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [
            torch.randn(size, generator=generator).to(dtype).requires_grad_()
            for size in self.shapes(shape)
        ]


def _silu_backward(g: Tensor, x: Tensor) -> list[Tensor]:
    return [g * x.sigmoid() * (1 + x * (1 - x.sigmoid()))]


def _sin_backward_without_tail(g: Tensor, x: Tensor) -> list[Tensor]:
    grad = g * x.cos()
    grad[-1, -1] = 0
    return [grad]


def srelu(x: Tensor) -> Tensor:
    right, left = 0.75 + 0.5 * (x - 0.75), -0.75 + 0.1 * (x + 0.75)
    return torch.where(x >= 0.75, right, torch.where(x <= -0.75, left, x))


def _srelu_backward(left: float, right: float) -> Backward:
    return lambda g, x: [g * torch.where(x >= 0.75, right, torch.where(x <= -0.75, left, 1.0))]


def _norm(*, centred: bool, dropped: str) -> Planted:
    """Layer norm or RMS norm, whose wrong backward lacks the term of the "mean" or the "scale"."""

    def normalise(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x - x.mean(-1, keepdim=True) if centred else x
        r = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return x * r, r

    def backward(g: Tensor, x: Tensor, w: Tensor, without: str = "") -> list[Tensor]:
        h, r = normalise(x)
        terms = {
            "mean": centred * (g * w).mean(-1, keepdim=True),
            "scale": h * (g * w * h).mean(-1, keepdim=True),
        }
        shared = sum(term for name, term in terms.items() if name != without)
        return [r * (g * w - shared), (g * h).sum(0)]

    return Planted(
        lambda x, w: normalise(x)[0] * w,
        backward,
        functools.partial(backward, without=dropped),
        lambda shape: [shape, shape[1:]],
    )


# Terms that are spread so thin over a long row that they hide in each element's rounding.
SHARED_TERMS = {
    "dropped scale term (RMS norm)": _norm(centred=False, dropped="scale"),
    "dropped mean term (layer norm)": _norm(centred=True, dropped="mean"),
    "dropped sum term (softmax)": Planted(
        lambda x: x.softmax(-1),
        lambda g, x: [x.softmax(-1) * (g - (g * x.softmax(-1)).sum(-1, keepdim=True))],
        lambda g, x: [x.softmax(-1) * g],
    ),
}
FAULTS = SHARED_TERMS | {
    "dropped term (SiLU)": Planted(F.silu, _silu_backward, lambda g, x: [g * x.sigmoid()]),
    "swapped gradients (a * b)": Planted(
        torch.mul,
        lambda g, a, b: [g * b, g * a],
        lambda g, a, b: [g * a, g * b],
        lambda shape: [shape, shape],
    ),
    "wrong last element (sin)": Planted(
        torch.sin, lambda g, x: [g * x.cos()], _sin_backward_without_tail
    ),
    "missing reduction (x + bias)": Planted(
        torch.add,
        lambda g, x, bias: [g, g.sum(0)],
        lambda g, x, bias: [g, g[0]],
        lambda shape: [shape, shape[1:]],
    ),
    "ignores grad_output (mean of squares)": Planted(
        lambda x: x.square().mean(),
        lambda g, x: [g * 2 * x / x.numel()],
        lambda g, x: [2 * x / x.numel()],
    ),
    "slopes swapped (SReLU)": Planted(srelu, _srelu_backward(0.1, 0.5), _srelu_backward(0.5, 0.1)),
}


def planted_faults() -> None:
    print("| Fault | Oracle | Right: pass | Right: fail | Wrong: fail | Wrong: pass |")
    print("|---|---|---|---|---|---|")
    for name, fault in FAULTS.items():
        for oracle, reference in (("differences", None), ("reference", fault.forward)):
            right, wrong = (
                [
                    gradcheck(
                        kernel(fault.forward, backward),
                        fault.inputs(shape, dtype, seed=1),
                        reference=reference,
                        raise_exception=False,
                    ).verdict
                    for dtype in DTYPES
                    for shape in SHAPES
                ]
                for backward in (fault.right, fault.wrong)
            )
            print(
                f"| {name} | {oracle} | {right.count('pass')}/{len(right)} | {right.count('fail')} "
                f"| {wrong.count('fail')}/{len(wrong)} | {wrong.count('pass')} |"
            )


def million_elements() -> None:
    print("| Function | dtype | Verdict | Resolution | Calls | CPU time |")
    print("|---|---|---|---|---|---|")
    functions = {"SReLU": srelu, "mean of squares": lambda x: x.square().mean()}
    for name, fn in functions.items():
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(10**6, generator=torch.Generator().manual_seed(0)).to(dtype)
            start = time.process_time()
            report = gradcheck(fn, x.requires_grad_(), raise_exception=False)
            print(
                f"| {name} | {dtype} | {report.verdict} | {report.resolution:.2g} | {report.calls} "
                f"| {time.process_time() - start:.0f} s |"
            )


def many_inputs() -> None:
    print("| Inputs | Verdict | Calls | CPU time |")
    print("|---|---|---|---|")
    generator = torch.Generator().manual_seed(0)
    for count in (3, 10, 30, 100, 300):
        inputs = [torch.randn(3, generator=generator).requires_grad_() for _ in range(count)]
        start = time.process_time()
        report = gradcheck(lambda *xs: sum(x.sin().sum() for x in xs), inputs)
        seconds = time.process_time() - start
        print(f"| {count} | {report.verdict} | {report.calls} | {seconds:.2f} s |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.set_defaults(study=planted_faults)
    for flag, study, text in (
        ("--million", million_elements, "count calls on a large input"),
        ("--many", many_inputs, "count calls on many small inputs"),
    ):
        parser.add_argument(flag, dest="study", action="store_const", const=study, help=text)
    parser.parse_args().study()
