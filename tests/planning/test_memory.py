import torch
from torch import nn

import precise
from support.memory import peak_bytes


def test_planning_holds_few_copies_of_the_logits():
    """In float32 logits: themselves, one direction, two 16-bit losses, and one for all blocks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16384)).eval()
    batches = [torch.randn(1024, 16) for _ in range(2)]
    logits = 1024 * 16384 * 4
    assert (
        peak_bytes(lambda: precise.plan(model, batches, torch.bfloat16, metric="kl")) < 4 * logits
    )
