"""Trains a small network on scikit-learn's digits under autocast, with fused and with eager SReLU.

    python examples/train_digits.py [--epochs 8] [--device cpu]

Both networks start from the same weights and take turns on the same batches.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import precise
from precise.__main__ import describe

BATCH, WIDTH, HELD_OUT = 64, 128, 360


class EagerSReLU(precise.nn.SReLU):
    """The same function as it is usually written."""

    def forward(self, x: Tensor) -> Tensor:
        left = self.threshold_l + self.alpha_l * (x - self.threshold_l)
        right = self.threshold_r + self.alpha_r * (x - self.threshold_r)
        return torch.where(
            x >= self.threshold_r, right, torch.where(x <= self.threshold_l, left, x)
        )


ACTIVATIONS = {"precise.nn.SReLU": precise.nn.SReLU, "eager SReLU": EagerSReLU}


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16)


def seconds(function: Callable[[], None], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - start


class Learner:
    def __init__(self, activation: type[nn.Module], device: torch.device) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(64, WIDTH),
            activation(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            activation(WIDTH),
            nn.Linear(WIDTH, 10),
        ).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=3e-3, fused=True)

    def step(self, images: Tensor, labels: Tensor) -> None:
        with autocast(images.device):
            loss = nn.functional.cross_entropy(self.model(images), labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    @torch.no_grad()
    def accuracy(self, images: Tensor, labels: Tensor) -> float:
        with autocast(images.device):
            return (self.model(images).argmax(1) == labels).float().mean().item()


def seconds_alone(activation: type[nn.Module], device: torch.device) -> float:
    """Forward and backward of the activation by itself, on a convolutional network's features."""
    module = activation((64, 1, 1)).to(device)
    x = torch.randn(8, 64, 56, 56, device=device, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn_like(x)

    def run() -> None:
        with autocast(device):
            y = module(x)
        torch.autograd.grad(y, [x, *module.parameters()], grad.to(y.dtype))

    times = [seconds(run, device) for _ in range(20)]
    return statistics.median(times[10:])  # The first ones warm up the allocator.


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    device = torch.device(options.device)
    for name, fact in describe().items():
        print(f"{name + ':':14}{fact}")

    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 8 - 1, dtype=torch.float32, device=device)
    labels = torch.tensor(digits, device=device)
    test, train = torch.randperm(len(images)).tensor_split([HELD_OUT])
    print(f"\n{len(train)} digits to train on, {len(test)} held out; bfloat16 autocast on {device}")

    learners = {name: Learner(activation, device) for name, activation in ACTIVATIONS.items()}
    steps: dict[str, list[float]] = {name: [] for name in learners}
    for _ in trange(options.epochs, unit="epoch", leave=False, disable=None):
        for batch in train[torch.randperm(len(train))].split(BATCH):
            for name, learner in learners.items():
                step = partial(learner.step, images[batch], labels[batch])
                steps[name].append(seconds(step, device))

    print(f"\n{'':18}{'accuracy':>10}{'training step':>16}{'activation alone*':>20}")
    times = []
    for name, learner in learners.items():
        accuracy = learner.accuracy(images[test], labels[test])
        step_ms = 1e3 * statistics.median(steps[name])
        alone_ms = 1e3 * seconds_alone(ACTIVATIONS[name], device)
        times.append((step_ms, alone_ms))
        print(f"{name:18}{accuracy:10.1%}{step_ms:13.2f} ms{alone_ms:17.2f} ms")
    step_gain, alone_gain = (eager / fused for fused, eager in zip(*times, strict=True))
    print(f"{'speed-up':28}{step_gain:15.1f}x{alone_gain:19.1f}x")
    print("\n* forward and backward on a bfloat16 tensor of shape (8, 64, 56, 56)")


if __name__ == "__main__":
    main()
