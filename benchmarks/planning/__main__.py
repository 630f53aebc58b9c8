"""Plan for real models in both 16-bit dtypes, and judge each plan on inputs that it did not see.

    python -m benchmarks.planning --out build/planning

Needs the `models` and `examples` extras and espeak-ng, and downloads about 2 GB on the first run.
"""

import argparse
import copy
import inspect
import json
import math
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import precise

from .models import CASES

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
NEW_TOKENS = 8


def error_of(run, batches, references, metric):
    found, exact = (
        torch.cat([values.double().flatten(0, -2) for values in outputs])
        for outputs in ([run(batch)[0] for batch in batches], references)
    )
    if metric == "l2":
        error = (found - exact).norm() / exact.norm()
    else:
        log_q, log_p = found.log_softmax(-1), exact.log_softmax(-1)
        error = F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    return error.item() if error.isfinite() else math.inf


def narrowed(batch, dtype):
    return {key: t.to(dtype) if t.is_floating_point() else t for key, t in batch.items()}


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def race(first, second, rounds):
    """The first's median time, and the median ratio of the second's to it, taking turns."""
    first(), second()  # oneDNN compiles its kernels at their first use
    pairs = [(timed(first)[1], timed(second)[1]) for _ in range(rounds)]
    return statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs)


def decoder(model, batch):
    """A function that decodes one more token after the batch's, with a key-value cache."""
    output = model(**batch, use_cache=True)
    # Transformers has had both names.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    state = {name: output.past_key_values, "input_ids": torch.tensor([[100]])}
    if model.config.is_encoder_decoder:
        state["decoder_input_ids"] = state.pop("input_ids")
        state["encoder_outputs"] = (output.encoder_last_hidden_state,)
    return lambda: model(**state, use_cache=True)


def greedy(model, batches):
    prompts = [batch["input_ids"] for batch in batches]
    return [model.generate(p, max_new_tokens=16, do_sample=False).tolist() for p in prompts]


@torch.no_grad()
def measure(case, dtype, rounds):
    model = case.load()
    seen, unseen = case.batches(model)
    plan, seconds = timed(lambda: precise.plan(model, seen, dtype, metric=case.metric))
    planned, cast = plan.apply(copy.deepcopy(model)), copy.deepcopy(model).to(dtype)
    references, wide_seconds = timed(lambda: [model(**batch)[0] for batch in unseen])

    def under_autocast(batch):
        with torch.autocast("cpu", dtype):
            return model(**batch)

    def judge(run):
        return error_of(run, unseen, references, case.metric)

    row = {
        "cast": judge(lambda batch: cast(**narrowed(batch, dtype))),
        "autocast": judge(under_autocast),
        "plan": judge(lambda batch: planned(**batch)),
        "extra": plan.extra_bytes / plan.cast_bytes,
    }
    if model._keep_in_fp32_modules or model._keep_in_fp32_modules_strict:
        listed = case.load(dtype)
        if any(parameter.dtype == torch.float32 for parameter in listed.parameters()):
            row["list"] = judge(lambda batch: listed(**narrowed(batch, dtype)))

    batch = narrowed(seen[0], dtype)
    forward, row["forward"] = race(lambda: cast(**batch), lambda: planned(**batch), rounds)
    row["seconds"], row["passes"] = seconds, seconds / max(forward * len(seen), wide_seconds)
    if case.generates:
        row["decoding"] = race(decoder(cast, batch), decoder(planned, batch), NEW_TOKENS * rounds)[
            1
        ]
        if model.config.is_encoder_decoder:
            row["same_text"] = greedy(planned, unseen) == greedy(model, unseen)
    return plan, row


def format_row(name, dtype, row):
    def error(key):
        return "" if key not in row else f"{row[key]:.1e}" if row[key] < math.inf else "not finite"

    gain = row["cast"] / row["plan"]
    cells = [
        name,
        dtype,
        CASES[name].metric,
        *map(error, ("cast", "autocast", "list", "plan")),
        f"{float(f'{gain:.2g}'):,g}" if gain < math.inf else "",
        f"{row['extra']:.2%}",
        f"{row['forward']:.2f}",
        f"{row['decoding']:.2f}" if "decoding" in row else "",
        f"{row['seconds']:.0f} s ({row['passes']:.0f})",
    ]
    return f"| {' | '.join(cells)} |"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--rounds", type=int, default=7, help="timed passes of each version")
    parser.add_argument("--out", type=Path, help="a folder for each plan and its figures")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    heads = ["Model", "dtype", "Metric", "Plain cast", "Autocast", "Own list", "Plan", "Gain"]
    heads += ["Extra bytes", "Forward", "Decoding", "Time to plan (passes)"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name in args.models:
        for dtype in args.dtypes:
            plan, row = measure(CASES[name], DTYPES[dtype], args.rounds)
            print(format_row(name, dtype, row), flush=True)
            if args.out:
                args.out.mkdir(parents=True, exist_ok=True)
                plan.save(args.out / f"{name}.{dtype}.plan.json")
                (args.out / f"{name}.{dtype}.json").write_text(json.dumps(row, indent=2))


if __name__ == "__main__":
    main()
