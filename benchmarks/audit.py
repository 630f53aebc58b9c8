"""Time and peak memory of `precise.audit`, as ratios to one forward pass.

    python benchmarks/audit.py [--tokens 2048] [--repeats 1] [--jitter]

Needs transformers, and Linux for the memory figures. The model is in float32, the audit has
`cast_to=torch.bfloat16`, and the forward pass is under `no_grad`. Each side gets a fresh process,
so that neither finds memory that the other has freed.
"""

import argparse
import dataclasses
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import precise


@dataclasses.dataclass
class Cost:
    seconds: float
    before: float  # Resident MiB, with the model loaded.
    peak: float
    findings: list[str]


def resident_mib(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) / 1024


def measure(audited: bool, options: argparse.Namespace) -> Cost:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.jitter:
        for parameter in model.parameters():
            parameter.data.mul_(1 + 2**-12)
    tokens = torch.randint(model.config.vocab_size, (1, options.tokens))

    def run(tokens: torch.Tensor) -> list[str]:
        if audited:
            report = precise.audit(model, (tokens,), cast_to=torch.bfloat16)
            if report.error:
                raise report.error
            return [f"[{f.code}] {f.where}: {f.message}\n  {f.fix}" for f in report.findings]
        with torch.no_grad():
            model(tokens)
        return []

    run(tokens[:, :8])  # Imports and first-call set-up.
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before, times = resident_mib("VmRSS"), []
    for _ in range(options.repeats):
        start = time.perf_counter()
        findings = run(tokens)
        times.append(time.perf_counter() - start)
    return Cost(statistics.median(times), before, resident_mib("VmHWM"), findings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--jitter",
        action="store_true",
        help="move the weights off the bfloat16 values they were published as, which need no check",
    )
    options = parser.parse_args()

    costs = []
    for audited in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            costs.append(process.submit(measure, audited, options).result())
    forward, audit = costs

    print(f"{options.model}, {options.tokens} tokens, {torch.get_num_threads()} threads")
    print(f"{'':32}{'forward':>9}{'audit':>9}{'ratio':>8}")
    for label, base, value in [
        ("time, s", forward.seconds, audit.seconds),
        ("peak of the process, MiB", forward.peak, audit.peak),
        (
            "peak above the loaded model, MiB",
            forward.peak - forward.before,
            audit.peak - audit.before,
        ),
    ]:
        print(f"{label:32}{base:9.1f}{value:9.1f}{value / base if base else float('nan'):7.2f}x")
    print(*audit.findings, sep="\n")


if __name__ == "__main__":
    main()
