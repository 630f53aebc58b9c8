"""The entry point: checks that need no run, the run, and the report."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import autocast
from .._core.nested import leaves_in, tensors_in
from .._core.progress import progress
from .._core.switches import tool
from .._core.trial import Trial
from .._trace import Inventory, is_narrow
from . import _autocast, _findings, _optimizer, _output, _runs
from ._findings import CODES, Finding
from ._fixes import Step
from ._folding import parent
from ._ranges import LIMIT, Ranges
from ._records import Raised
from ._remedies import Remedies
from ._report import Report
from ._runs import Run
from ._subject import Subject


@tool
def audit(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    cast_to: torch.dtype | None = None,
    optimizer: Optimizer | None = None,
) -> Report:
    """Run `model(*args, **kwargs)` under the caller's autocast state, and explain it.

    For each module the report has the dtypes that went in, were held and came out, the casts that
    happened, and its own error against a float64 replay on the same inputs. `report.findings` lists
    the problems, each with a fix, and `report.output_error` says how far the output is from that of
    a float32 run. An exception from the model is not raised: the report covers the run up to it,
    and has it as `report.error`.

    The model may be called several times. It is left as it was, and so are its gradients, the
    inputs, the optimizer and the random generators.

    Args:
        model: The model, in the mode (`train` or `eval`) to examine.
        args: Its positional arguments. A lone tensor stands for `(tensor,)`.
        kwargs: Its keyword arguments.
        backward: Also run backward, from the output's `loss` if it has one and else from all
            outputs, and examine the gradients.
        cast_to: Also report what would go wrong after `model.to(cast_to)`. Give the model as it
            is before that cast, and inputs as long as the real ones.
        optimizer: Also report the share of each parameter's next update that rounding loses. This
            implies `backward`.

    Example:
        >>> with precise.autocast(model):
        ...     report = precise.audit(model, (x,), cast_to=torch.bfloat16)
        >>> print(report)
    """
    args = (args,) if isinstance(args, Tensor) else args
    _check_arguments(model, args, kwargs, cast_to)
    if optimizer is not None:
        _optimizer.check(model, optimizer)
    backward = backward or optimizer is not None
    inputs = tuple(args), dict(kwargs or {})
    held = Inventory(model).all

    # What depends on the caller's autocast region, before a trial bypasses its cache.
    copies = {h.name: _autocast.cache_state(h.tensor) for h in held}
    findings = _runs.lost_pins(model)
    findings += [_findings.stale_weight(name) for name in copies if copies[name] == "stale"]
    caches = autocast.depth() > 0 and torch.is_autocast_cache_enabled()
    gradients = {id(p): p.grad for p in model.parameters() if p.is_leaf and p.grad is not None}

    objects = [leaf for leaf in leaves_in(inputs) if not isinstance(leaf, Tensor)]
    with progress("audit", unit="modules") as bar, Trial(model, *objects, watch=False) as trial:
        subject = Subject(model, inputs, backward, optimizer, trial, caches, bar.update, gradients)
        report = _examine(subject, cast_to)

    findings += report.findings
    if backward and not report.raised:
        detached = [name for name in copies if copies[name] == "detached"]
        findings += [_findings.no_gradient(name, "cached") for name in detached]
    mismatch = report.raised and any(finding.code == "dtype-mismatch" for finding in findings)
    if mismatch and _cuda_region_turned_itself_off():
        used = autocast.device_types([*tensors_in(inputs), *(h.tensor for h in held)])
        findings.append(_findings.autocast_turned_off(used))
    report.findings = _in_order(findings)
    return report


def _examine(subject: Subject, cast_to: torch.dtype | None) -> Report:
    given = _runs.as_given(subject, is_first=True, lanes_for=cast_to)
    runs, findings, errors = [given], given.findings, given.tracer.errors
    reruns = [functools.partial(_runs.as_given, subject)]
    can_alter = subject.can_be_altered
    if cast_to and is_narrow(cast_to) and can_alter and not given.failure:
        runs.append(_runs.after_cast(subject, cast_to))
        reruns.append(functools.partial(_runs.after_cast, subject, cast_to))
        # To the cast run the rounded weights are exact. The first run knows what they have lost.
        errors = {site: dict(own) for site, own in runs[-1].tracer.errors.items()}
        for site, harms in given.tracer.errors.items():
            errors.setdefault(site, {}).update((k, v) for k, v in harms.items() if k != site[0])

    last = runs[-1]
    if last is given and not given.tracer.has_narrowed:
        is_measured = given.outputs and cast_to is None
        reference = _output.Reference(Ranges(), 0.0 if is_measured else None)
    elif can_alter:
        reference = _output.reference(subject, last)
    else:
        reference = _output.Reference(Ranges())
    if cast_to and last is not given:
        findings = findings + _new_after_cast(given, last, reference.ranges, cast_to)

    # The first run is repeated only for findings that are its own, and no forecast of the cast.
    if last is not given and all(f.code == "rounded-constant" for f in given.findings):
        runs, reruns = runs[1:], reruns[1:]

    def rerun(steps: Sequence[Step]) -> list[Run]:
        return [run(steps) for run in reruns]

    remedies = Remedies(subject.model, runs, reference.ranges)
    return Report(
        remedies.find(_in_order(findings), rerun if can_alter else None),
        list(given.tracer.rows.values()),
        autocast.enabled(),
        _raised(given),
        reference.error,
        _output.sources(subject, errors, reference),
        last.lost_updates,
        _raised(last) if last is not given else None,
    )


def _raised(run: Run) -> Raised | None:
    if (failure := run.failure) is None:
        return None
    where = failure.where or ""
    return Raised(failure.error, where, failure.op, failure.operands, failure.in_backward)


def _new_after_cast(given: Run, cast: Run, ranges: Ranges, dtype: torch.dtype) -> list[Finding]:
    """The findings of the cast run that the first run has not explained."""
    constants = [f.where for f in given.findings if f.code == "rounded-constant"]
    explained = given.tracer.judge.constants.harmed | set(map(parent, constants))
    overflows = []
    # Large values that do no harm, such as the exponential in a sigmoid, are no finding.
    if cast.failure or any(f.code in ("non-finite", "drift") for f in cast.findings):
        overflows = [
            _findings.overflow(name, f"The result of {seen.op}", seen.own)
            for name, seen in ranges.of.items()
            if seen.own > LIMIT and name not in explained
        ]
        if dtype == torch.float16 and (size := ranges.of[""].inputs) > LIMIT:
            return [_findings.overflow("", "An input", size), *overflows]  # It was left wide.
    explained |= {finding.where for finding in overflows}
    effects = ("cast", "drift", "non-finite")
    return overflows + [
        _findings.after_cast(finding, dtype)
        for finding in cast.findings
        if not (finding.code in effects and finding.where in explained)
    ]


def _in_order(findings: list[Finding]) -> list[Finding]:
    """Causes before effects, and the first of each kind in each place."""
    unique: dict[tuple[str, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: CODES.index(finding.code)):
        unique.setdefault((finding.code, finding.where), finding)
    return list(unique.values())


def _check_arguments(model: Any, args: Any, kwargs: Any, cast_to: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"audit: model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"audit: args must be a tuple of positional arguments or one tensor, got "
            f"{type(args).__name__}. Pass keyword arguments as kwargs=."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"audit: kwargs must be a mapping or None, got {type(kwargs).__name__}")
    if cast_to is not None and not (isinstance(cast_to, torch.dtype) and cast_to.is_floating_point):
        raise TypeError(f"audit: cast_to must be a floating torch.dtype or None, got {cast_to!r}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"audit: {name} is uninitialized, and a run would initialize it for good. "
                "Call the model once first."
            )


def _cuda_region_turned_itself_off() -> bool:
    """Or so it seems: torch leaves nothing to tell it from a region with `enabled=False`."""
    return autocast.depth() > 0 and not autocast.enabled() and not torch.cuda.is_available()
