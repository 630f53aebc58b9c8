"""How the time of each tool grows with ten times the model or the data.

Usage: python benchmarks/tool_scaling.py
"""

import gc
import statistics
import time
import warnings

import torch
from torch import nn

import precise


class Shortcut(nn.Module):
    """Relies on its ReLU's working in place."""

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return (x + self.relu(x)) / 2


def pin_and_cast(size):
    entries = nn.ParameterList(torch.ones(4) for _ in range(size))
    return lambda: precise.check_pins(precise.pin(entries).half())


def widen_and_cast(size):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(size)))
    return lambda: precise.unpin(precise.widen(model, *map(str, range(size))).half())


def replace_in_place(size):
    blocks = (Shortcut() if i % 2 else nn.ReLU(inplace=True) for i in range(size))
    model = nn.Sequential(*(m for block in blocks for m in (nn.Linear(8, 8), block)))
    return lambda: precise.nn.replace_activations(model, torch.randn(4, 8))


def calibration(size):
    model = nn.Sequential(nn.Linear(512, 512), precise.nn.SReLU(512))
    return model, list(torch.randn(size, 32, 512))


def calibrate(size):
    model, batches = calibration(size)
    return lambda: precise.nn.calibrate(model, batches)


def forward_passes(size):
    model, batches = calibration(size)

    @torch.no_grad()
    def run():
        for batch in batches:
            model(batch)

    return run


def medians(*cases, repeats=5):
    """Milliseconds for each `(make, size)`, which take turns."""
    times = [[] for _ in cases]
    for _ in range(repeats):
        for (make, size), results in zip(cases, times, strict=True):
            run = make(size)
            gc.collect()
            start = time.process_time()
            run()
            results.append(1000 * (time.process_time() - start))
    return [statistics.median(results) for results in times]


def main():
    warnings.simplefilter("ignore", UserWarning)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, CPU time on one thread, medians of 5")
    print("| Work | Size | ms | At ten times the size | Ratio |\n|---|---|---|---|---|")
    for name, make, size in [
        ("`pin`, a cast and `check_pins`", pin_and_cast, 200),
        ("`widen`, a cast and `unpin`", widen_and_cast, 50),
        ("`replace_activations`, in-place ReLUs", replace_in_place, 20),
        ("`calibrate`, batches of 32 x 512", calibrate, 40),
    ]:
        small, large = medians((make, size), (make, 10 * size))
        print(f"| {name} | {size} | {small:.1f} | {large:.0f} | {large / small:.1f} |")
    tool, plain = medians((calibrate, 400), (forward_passes, 400))
    print(f"\ncalibrate, 400 batches: {tool:.0f} ms, {tool / plain:.2f} times the forward passes")


if __name__ == "__main__":
    main()
