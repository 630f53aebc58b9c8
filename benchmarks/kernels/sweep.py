"""Varies each constant of csrc/cuda/plan.h in turn, and writes sweep.md and sweep.json."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

from precise import _native

from . import report, timing
from .cases import SUITES, suite

VALUES = {
    "target_blocks": [256, 4096, 16384],
    "max_packs_per_thread": [4, 8, 16],
    "min_tile_packs": [4, 16, 32],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels.sweep", description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda", help="cpu only rehearses"
    )
    parser.add_argument("--suite", choices=SUITES, nargs="+", default=["gpu-check", "targets"])
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    if options.device == "cuda" and (reason := _native.why_no_cuda()):
        parser.error(f"there are no CUDA kernels: {reason}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU is visible")
    set_tuning = getattr(_native.module, "set_cuda_tuning", lambda **_: None)
    settings: dict[str, dict[str, int]] = {"default": {}}
    settings |= {f"{name}={v}": {name: v} for name, values in VALUES.items() for v in values}

    def tuned(prepare: timing.Prepare, setting: dict[str, int]) -> timing.Prepare:
        def prepare_tuned() -> Callable[[], object]:
            set_tuning(**setting)
            return prepare()

        return prepare_tuned

    results = {}
    cases = [case for name in options.suite for case in suite(name) if case.op == "srelu"]
    for case in tqdm(cases, unit="case"):
        inputs = timing.inputs_for(case, options.device)
        ours = case.rivals(inputs[0])["precise"]
        for which in case.passes:
            prepare = timing.preparation(ours, inputs, which)
            variants = {name: tuned(prepare, setting) for name, setting in settings.items()}
            times = timing.interleaved(variants, options.device, rounds=5, max_calls=10)
            results[f"{case.title}, {which}"] = {name: time for name, (time, _) in times.items()}

    text = f"{report.machine(options.device)}. Time over that with the default constants.\n\n"
    text += report.markdown_table(
        ["case", *settings],
        [
            [case, *(f"{t / times['default']:.2f}" for t in times.values())]
            for case, times in results.items()
        ],
    )
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "sweep.md").write_text(text)
    (options.out / "sweep.json").write_text(json.dumps(results, indent=1))
    print(text)


if __name__ == "__main__":
    main()
