"""Fine-tunes distilgpt2's blocks on Python's manual: in float32, in bfloat16, and with ours.

python -m benchmarks.optim.finetune [--plot docs/finetune.png]
"""

import argparse
import contextlib
import copy
import statistics
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib import pyplot
from torch import Tensor, bfloat16
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import precise

MODEL = "distilbert/distilgpt2"
FLOAT32, PLAIN = "float32", "bfloat16, torch's AdamW"
OURS, ROUNDED = "bfloat16, our AdamW", "bfloat16, our AdamW, from rounded weights"
STYLES = {
    FLOAT32: ("black", "-"),
    PLAIN: ("tab:red", "-"),
    OURS: ("tab:blue", "--"),
    ROUNDED: ("tab:green", ":"),
}
LENGTH, ROWS, HELD_OUT_ROWS = 64, 1, 4


class Float32Products(TorchDispatchMode):
    """Multiplies bfloat16 matrices as bfloat16 hardware does: sums in float32, and one rounding.

    torch's own products take many times as long on a CPU without bfloat16 instructions.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.__name__.split(".")[0] in ("mm", "addmm", "bmm") and args[0].dtype == bfloat16:
            return op(*(arg.float() for arg in args), **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})


@dataclass
class Run:
    curve: dict[int, float]  # the held-out loss by step, as the model itself computes it
    weights_loss: float  # of the final weights, in a float32 model
    unchanged: float  # the share of the blocks' weights that never moved


def load_rows(device: str) -> tuple[Tensor, Tensor]:
    """Rows of tokens to train on, and rows to hold out."""
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    text = "\n\n".join(paragraphs)  # Topics quote each other, so each paragraph is taken once.
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    rows = torch.tensor(tokens, device=device).unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[HELD_OUT_ROWS:], rows[:HELD_OUT_ROWS]


def loss_of(model: Any, rows: Tensor) -> Tensor:
    logits = model(rows, use_cache=False).logits[:, :-1].float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def fine_tune(pretrained: Any, kind: str, seed: int, data: Any, options: Any) -> Run:
    rows, held_out = data
    model = copy.deepcopy(pretrained).to(torch.float32 if kind == FLOAT32 else bfloat16)
    params = model.requires_grad_(False).transformer.h.requires_grad_().parameters()
    if kind in (FLOAT32, PLAIN):
        optimizer = torch.optim.AdamW(params, options.lr, fused=True)
    else:
        optimizer = precise.optim.AdamW(params, options.lr, seed=seed)
    if kind == OURS:
        precise.optim.load_wide_state_dict(model, optimizer, pretrained.state_dict())

    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    curve = {}
    for step, batch in enumerate(order.split(ROWS)[: options.steps + 1]):
        with Float32Products() if rows.is_cpu and kind != FLOAT32 else contextlib.nullcontext():
            if step % options.every == 0 or step == options.steps:
                with torch.no_grad():
                    curve[step] = loss_of(model, held_out).item()
            if step == options.steps:
                break
            loss_of(model, rows[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()

    is_ours = kind in (OURS, ROUNDED)
    state = precise.optim.wide_state_dict(model, optimizer) if is_ours else model.state_dict()
    start = pretrained.state_dict()
    if kind in (PLAIN, ROUNDED):
        start = {name: weight.bfloat16() for name, weight in start.items()}
    blocks = [(state[k], v) for k, v in start.items() if ".h." in k]
    same = sum((new == old).sum().item() for new, old in blocks)
    final = curve[options.steps]
    if kind != FLOAT32:
        model.float().load_state_dict(state)
        with torch.no_grad():
            final = loss_of(model, held_out).item()
    return Run(curve, final, same / sum(old.numel() for _, old in blocks))


def plot(runs: dict[str, list[Run]], path: str) -> None:
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for kind in runs:
        color, style = STYLES[kind]
        losses = torch.tensor([list(run.curve.values()) for run in runs[kind]])
        steps = list(runs[kind][0].curve)
        axes.plot(steps, losses.mean(0), style, color=color, marker=".", label=kind)
        axes.fill_between(steps, *losses.aminmax(dim=0), color=color, alpha=0.12, linewidth=0)
    axes.set(xlabel="step", ylabel="held-out loss", xticks=steps)
    axes.set_title(f"distilgpt2: mean and range of {len(losses)} seeds")
    axes.legend()
    figure.savefig(path, dpi=110)


def summary(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--every", type=int, default=8, help="steps between evaluations")
    parser.add_argument("--seeds", type=int, default=3, help="each chooses the batches")
    parser.add_argument("--runs", nargs="+", choices=STYLES, default=list(STYLES))
    parser.add_argument("--plot", help="where to save the curves")
    options = parser.parse_args()

    pretrained = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="eager"
    )
    pretrained.to(options.device).eval()  # no dropout
    data = load_rows(options.device)
    runs: dict[str, list[Run]] = {kind: [] for kind in options.runs}
    for seed in range(options.seeds):
        for kind, done in runs.items():
            done.append(fine_tune(pretrained, kind, seed, data, options))
            print(f"seed {seed}, {kind}: {done[-1]}", flush=True)

    print("\n| Run | Final loss | The same weights, run in float32 | Weights unchanged |")
    print("|---|---|---|---|")
    for kind, done in runs.items():
        final = summary([run.curve[options.steps] for run in done])
        weights = summary([run.weights_loss for run in done])
        print(
            f"| {kind} | {final} | {weights} | {statistics.mean(r.unchanged for r in done):.1%} |"
        )
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
