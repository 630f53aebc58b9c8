"""How often `precise.testing.gradcheck` is right, on PyTorch's own operators.

    python benchmarks/gradcheck/opinfo.py [--every N] [--stock] [--json FILE]

Operators: every OpInfo with a CPU backward in the dtype, except those that OpInfo itself marks as
non-deterministic, has to seed, or excuses from its float64 gradient test.

Samples: one per operator and dtype, drawn with a fixed seed from the operator's first 24. A sample
is eligible if it has 1 to 4,096 dense real elements that require grad, and if the same values in
float64 give a repeatable, non-empty, finite result and finite gradients.

For a shorter run, `--every N` takes one operator in N, chosen by a checksum of its name.
"""

import argparse
import itertools
import json
import random
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from precise.testing import gradcheck

SCALE_ERRORS = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
FIRST_SAMPLES, MAX_ELEMENTS = 24, 4096
# The other faults, and the search for stock's tolerances, use one case in this many.
STRIDE = 8
STOCK_STEPS = (1e-3, 1e-2, 1e-1, 0.25)
STOCK_TOLERANCES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)

Function = Callable[..., tuple[Tensor, ...]]
Fault = Callable[[Tensor], Tensor]


@dataclass
class Case:
    name: str
    fn: Function
    inputs: list[Tensor]
    # In float64, for the cotangents of `gradients`.
    exact: list[Tensor]
    # That of the coarsest dtype in or out; the two differ only for casts.
    scale_error: float

    @property
    def moving(self) -> list[int]:
        """The inputs whose true gradient is not all zero, float64's own rounding aside."""
        return [k for k, g in enumerate(self.exact) if g.numel() and g.abs().max() > 1e-10]


class _Tamper(torch.autograd.Function):
    """The identity, with a faulty backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, fault: Fault) -> Tensor:
        ctx.fault = fault
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.fault(grad), None


def tampered(fn: Function, fault: Fault, which: Sequence[int]) -> Function:
    return lambda *xs: fn(*(_Tamper.apply(x, fault) if k in which else x for k, x in enumerate(xs)))


def scaled(case: Case, which: Sequence[int]) -> Function:
    factor = 1 + case.scale_error
    return tampered(case.fn, lambda grad: grad * factor, which)


def _zero_last(grad: Tensor) -> Tensor:
    return torch.cat([grad.flatten()[:-1], grad.new_zeros(1)]).view(grad.shape)


def other_faults(case: Case) -> Iterator[tuple[str, Function]]:
    """Each is planted only where it changes the true gradient."""
    if len(case.moving) > 1:
        yield "one gradient of several scaled", scaled(case, case.moving[-1:])
    first = case.moving[0]
    if case.exact[first].flatten()[-1].abs() > 1e-10:
        yield "last element zero", tampered(case.fn, _zero_last, [first])
    yield (
        "ignores grad_output",
        lambda *xs: tuple(_Tamper.apply(y, torch.ones_like) for y in case.fn(*xs)),
    )


def gradients(fn: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    outputs = fn(*inputs)
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in outputs]
    found = torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
    return [g.to_dense().double() for g in found]


def _as_function(op: Any, sample: Any) -> tuple[Function, list[Tensor]]:
    arguments = [sample.input, *sample.args, *sample.kwargs.values()]
    count = 1 + len(sample.args)
    tensors = [x for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor)]
    checked = [x for x in tensors if x.requires_grad]
    holders = [k for k, x in enumerate(arguments) if pytree.tree_any(torch.is_tensor, x)]

    def fn(*inputs: Tensor) -> tuple[Tensor, ...]:
        given = iter(inputs)

        def fill(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return type(x)(map(fill, x))
            if not isinstance(x, Tensor):
                return x
            if x.requires_grad:
                return next(given)
            return x.to(inputs[0].dtype, copy=True) if x.dtype == checked[0].dtype else x

        filled = list(arguments)
        for k in holders:
            filled[k] = fill(filled[k])
        kwargs = dict(zip(sample.kwargs, filled[count:], strict=True))
        result = op.gradcheck_wrapper(op.op, *filled[:count], **kwargs)
        result = sample.output_process_fn_grad(result)
        return tuple(
            torch.view_as_real(y.resolve_conj()) if y.is_complex() else y.to_dense()
            for y in ((result,) if isinstance(result, Tensor) else pytree.tree_leaves(result))
            if isinstance(y, Tensor) and y.requires_grad
        )

    return fn, [x.detach().clone().requires_grad_() for x in checked]


def _case(op: Any, sample: Any, dtype: torch.dtype) -> Case | None:
    fn, inputs = _as_function(op, sample)
    if any(x.layout != torch.strided or x.dtype != dtype for x in inputs):
        return None
    if not 1 <= sum(x.numel() for x in inputs) <= MAX_ELEMENTS:
        return None
    wide = [x.detach().double().requires_grad_() for x in inputs]
    try:
        scale_error = max(SCALE_ERRORS.get(t.dtype, 0) for t in (*inputs, *fn(*inputs)))
        outputs, again = fn(*wide), fn(*wide)
        exact = gradients(fn, wide)
    except (RuntimeError, ValueError):  # No float64 oracle, or the sample does not run.
        return None
    eligible = (
        any(y.numel() for y in outputs)
        and all(map(torch.equal, outputs, again))
        and all(t.isfinite().all() for t in (*outputs, *exact))
    )
    return Case(op.full_name, fn, inputs, exact, scale_error) if eligible else None


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def operators(dtype: torch.dtype) -> list[Any]:
    def seeded(op: Any) -> bool:
        return hasattr(op.op, "__code__") and "wrapper_set_seed" in op.op.__code__.co_names

    def excused(op: Any) -> bool:
        return any(
            getattr(mark, "test_name", None) == "test_fn_grad"
            and mark.device_type in (None, "cpu")
            and mark.active_if is True
            and (mark.dtypes is None or torch.float64 in mark.dtypes)
            for mark in op.skips
        )

    return [
        op
        for op in op_db
        if op.supports_autograd
        and dtype in op.supported_backward_dtypes("cpu")
        and not getattr(op, "has_nondeterministic_output", False)  # torch 2.11 has no such mark
        and not (seeded(op) or excused(op))
    ]


def draw(op: Any, dtype: torch.dtype, seed: int = 0) -> Case | None:
    key = _checksum(f"{op.full_name} {dtype} {seed}")
    torch.manual_seed(key)
    stream = op.sample_inputs("cpu", dtype, requires_grad=True, set_seed=False)
    samples = list(itertools.islice(stream, FIRST_SAMPLES))
    random.Random(key).shuffle(samples)
    return next(filter(None, (_case(op, sample, dtype) for sample in samples)), None)


def verdict(fn: Function, case: Case, **options: Any) -> str:
    return gradcheck(fn, case.inputs, raise_exception=False, **options).verdict


def stock(fn: Function, case: Case, **options: float) -> str:
    # Stock steps its inputs in place, and leaves them changed if the function raises.
    inputs = [x.detach().clone().requires_grad_() for x in case.inputs]
    try:
        agrees = torch.autograd.gradcheck(
            fn, inputs, raise_exception=False, check_undefined_grad=False, **options
        )
    except (RuntimeError, ValueError):  # Its step left the domain.
        agrees = False
    return "pass" if agrees else "fail"


def best_stock_options(cases: Sequence[Case]) -> dict[str, float]:
    """The setting under which stock most often passes a right backward and fails its twin."""
    # Stock's time grows with the Jacobian, and the grid has many points.
    cases = [c for c in cases if c.moving and sum(x.numel() for x in c.inputs) <= 64][::STRIDE]
    grid = [
        {"eps": eps, "atol": tolerance, "rtol": tolerance}
        for eps, tolerance in itertools.product(STOCK_STEPS, STOCK_TOLERANCES)
    ]
    return max(
        grid,
        key=lambda options: sum(
            stock(c.fn, c, **options) == "pass"
            and stock(scaled(c, c.moving), c, **options) == "fail"
            for c in cases
        ),
    )


def measure(case: Case, stock_options: dict[str, float] | None, faults: bool) -> dict[str, Any]:
    """The verdicts on one case, as `{checker: [right backward, scaled backward]}`."""
    fns = [case.fn, scaled(case, case.moving)] if case.moving else [case.fn]
    verdicts = {"precise": [verdict(fn, case) for fn in fns]}
    if stock_options is not None:
        verdicts["stock, defaults"] = [stock(fn, case) for fn in fns]
        verdicts["stock, best setting"] = [stock(fn, case, **stock_options) for fn in fns]
    record = {"name": case.name, "verdicts": verdicts, "faults": {}}
    if verdicts["precise"][0] == "fail":
        record["error against float64"] = max(
            float((got - exact).abs().max() / exact.abs().max())
            for got, exact in zip(gradients(case.fn, case.inputs), case.exact, strict=True)
            if exact.numel()
        )
    if faults and case.moving:
        record["faults"] = {name: verdict(fn, case) for name, fn in other_faults(case)}
    return record


def _share(verdicts: Sequence[str], wanted: str) -> str:
    count = verdicts.count(wanted)
    return f"{100 * count / max(len(verdicts), 1):.1f}% ({count}/{len(verdicts)})"


def summarise(results: dict[str, list[dict[str, Any]]]) -> None:
    print("| dtype | Checker | Right: fail | Right: pass | Scaled: fail | Scaled: pass |")
    print("|---|---|---|---|---|---|")
    for dtype, records in results.items():
        for checker in records[0]["verdicts"]:
            pairs = [
                record["verdicts"][checker] for record in records if checker in record["verdicts"]
            ]
            right, wrong = [p[0] for p in pairs], [p[1] for p in pairs if len(p) > 1]
            if right:
                print(
                    f"| {dtype} | {checker} | {right.count('fail')} | {_share(right, 'pass')} "
                    f"| {_share(wrong, 'fail')} | {wrong.count('pass')} |"
                )
    for dtype, records in results.items():
        for fault in sorted({name for record in records for name in record["faults"]}):
            found = {r["name"]: r["faults"][fault] for r in records if fault in r["faults"]}
            missed = [name for name, outcome in found.items() if outcome == "pass"]
            print(f"{dtype}, {fault}: fail {_share([*found.values()], 'fail')}, pass {missed}")
        for record in records:
            if record["verdicts"]["precise"] not in (["pass"], ["pass", "fail"]):
                error = record.get("error against float64")
                detail = "" if error is None else f" (off by {error:.2g} against float64)"
                print(f"{dtype}, {record['name']}: {record['verdicts']['precise']}{detail}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--every", type=int, default=1, help="take one operator in this many")
    names = [str(dtype).removeprefix("torch.") for dtype in SCALE_ERRORS]
    parser.add_argument("--dtype", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, default=0, help="draws other samples and values")
    parser.add_argument("--stock", action="store_true", help="run stock too, on every second case")
    parser.add_argument("--json", type=Path, help="write every verdict to this file")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    results = {}
    for dtype in [getattr(torch, name) for name in args.dtype]:
        chosen = [op for op in operators(dtype) if _checksum(op.full_name) % args.every == 0]
        cases = [case for op in chosen if (case := draw(op, dtype, args.seed))]
        options = best_stock_options(cases) if args.stock else None
        print(f"{dtype}: {len(cases)} of {len(chosen)} operators have a sample; stock: {options}")
        results[str(dtype).removeprefix("torch.")] = [
            measure(case, options if k % 2 == 0 else None, faults=k % STRIDE == 0)
            for k, case in enumerate(cases)
        ]
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    summarise(results)
    print(f"torch {torch.__version__}, {time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
