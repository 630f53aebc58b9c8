"""Plans a small language model that needs no download, and checks the plans on other inputs."""

import argparse
import copy
import sys

import torch
from torch import Tensor, nn

import precise

WORDS, WIDTH = 512, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(self.norm(x)).relu())


def make_model() -> nn.Module:
    """Its residual stream passes float16's limit, as T5's does."""
    blocks = [Block(), Block()]
    for block in blocks:
        block.up.weight.data *= 500
        block.down.weight.data *= 500
    head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, *head).eval()


@torch.no_grad()
def error(converted: nn.Module, model: nn.Module, batch: Tensor) -> float:
    reference = model(batch)
    return float((converted(batch).float() - reference).norm() / reference.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    device = parser.parse_args().device
    torch.manual_seed(0)
    model = make_model().to(device)
    *batches, unseen = torch.randint(WORDS, (3, 4, 16)).to(device)
    for dtype in torch.float16, torch.bfloat16:
        plan = precise.plan(model, batches, dtype)
        planned = copy.deepcopy(model)
        plan.apply(planned)
        found = error(planned, model, unseen)
        plain = error(copy.deepcopy(model).to(dtype), model, unseen)
        print(f"{plan}\n{dtype} on other inputs: error {found:.1e}; with a plain cast {plain:.1e}")
        # The error is a mean over 32,768 values, so it varies little from batch to batch.
        if not (plan.met and found <= 2 * plan.error):
            sys.exit(f"The plan for {dtype} does not hold.")


if __name__ == "__main__":
    main()
