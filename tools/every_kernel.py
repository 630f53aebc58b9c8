"""Launches every CUDA kernel on small inputs with ragged ends, for compute-sanitizer to watch.

`linear` is left out: it has no kernel of its own, and runs those of `cast` around cuBLAS.
"""

import argparse
import itertools

import torch

import precise

DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

SRELU_SHAPES = [  # of x, and of each parameter
    ((9001,), (1,)),  # planes: one channel, in several blocks
    ((3, 2, 301), (2, 1)),  # planes that begin and end within a pack
    ((150, 72), (72,)),  # columns: several tiles and blocks of rows
    ((67, 3), (3,)),  # columns whose channels repeat to fill a pack
    ((5, 6, 49), (6, 1)),  # columns of tiny planes
]
ROTARY_SHAPES = [  # of x, and of each table
    ((3, 5, 40), (3, 1, 16)),  # packs: rows that share a table, and features that pass through
    ((3, 16), (3, 8)),  # packs: a row per thread
    ((2, 3, 7), (3, 3)),  # the general kernel
]


def sample(shape: tuple[int, ...], dtype: torch.dtype, device: str, offset: int = 0):
    """A tensor that ends where its allocation does, so that an overrun is out of bounds."""
    storage = torch.randn(offset + torch.Size(shape).numel()).to(dtype).to(device)
    return storage[offset:].view(shape).requires_grad_()


def run_srelu(device: str) -> None:
    for dtype, (shape, parameter_shape), offset in itertools.product(DTYPES, SRELU_SHAPES, (0, 1)):
        x, grad = (sample(shape, dtype, device, offset) for _ in range(2))
        parameters = [sample(parameter_shape, torch.float32, device) for _ in range(4)]
        y = precise.srelu(x, *parameters)
        for wanted in [x], [x, *parameters], parameters[:1]:
            torch.autograd.grad(y, wanted, grad, retain_graph=True)
        torch.autograd.grad(y.sum(), [x, *parameters])  # a gradient of one element, expanded


def run_rotary(device: str) -> None:
    cases = itertools.product(DTYPES, DTYPES[2:], ROTARY_SHAPES, (False, True))
    for dtype, table_dtype, (shape, table_shape), interleaved in cases:
        x, grad = (sample(shape, dtype, device) for _ in range(2))
        tables = [sample(table_shape, table_dtype, device) for _ in range(2)]
        torch.autograd.grad(precise.rotary(x, *tables, interleaved), [x, *tables], grad)


def run_cast(device: str) -> None:
    for source, result, offset in itertools.product(DTYPES, DTYPES, (0, 1)):
        precise.cast(sample((9001,), source, device, offset), result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    device = parser.parse_args().device
    torch.manual_seed(0)
    for run in run_srelu, run_rotary, run_cast:
        run(device)
        if device == "cuda":
            torch.cuda.synchronize()
        print(f"{run.__name__}: done", flush=True)


if __name__ == "__main__":
    main()
