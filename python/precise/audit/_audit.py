"""The entry point: checks that need no run, the run, and the report."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._trace import Held, Inventory, is_plain
from ..amp._nested import map_tensors, tensors_in
from ..amp._region import device_types
from ..pinning import _lost_pins
from . import _autocast, _findings
from ._backward import Backward, roots_of
from ._constants import Constants
from ._findings import CODES, Finding
from ._report import Raised, Report
from ._snapshot import Snapshot
from ._tracer import Tracer

_PROGRESS_DELAY = 2.0  # Seconds.


def audit(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    cast_to: torch.dtype | None = None,
) -> Report:
    """Run `model(*args, **kwargs)` once, under the caller's autocast state, and explain it.

    For each module the report has the dtypes that went in, were held and came out, the casts that
    happened, and its own error against a float64 replay on the same inputs. `report.findings` lists
    the problems, each with a fix. An exception from the model is not raised: the report covers the
    run up to it, and has it as `report.error`.

    The model, its gradients, the input tensors and the random generators are left as they were.

    Args:
        model: The model, in the mode (`train` or `eval`) to examine.
        args: Its positional arguments. A lone tensor stands for `(tensor,)`.
        kwargs: Its keyword arguments.
        backward: Also run backward, from the output's `loss` if it has one and else from all
            outputs, and report parameters that get no gradient.
        cast_to: Also report the tensors that `model.to(cast_to)` must not round. Give the model
            as it is before that cast, and inputs as long as the real ones.

    Example:
        >>> with precise.autocast(model):
        ...     report = precise.audit(model, (x,), cast_to=torch.bfloat16)
        >>> print(report)
    """
    from tqdm import tqdm

    args = (args,) if isinstance(args, Tensor) else args
    _check_arguments(model, args, kwargs, cast_to)
    inventory = Inventory(model)
    inputs = tensors_in((args, kwargs))
    copies = {held: _cache_state(held.tensor) for held in inventory.all}
    findings = _lost_pin_findings(model)
    findings += [_findings.stale_weight(h.name) for h in copies if copies[h] == "stale"]

    progress = tqdm(
        desc="audit",
        total=len(list(model.modules())),
        unit=" modules",
        delay=_PROGRESS_DELAY,
        leave=False,
    )
    with progress, _eager(), _grad_mode(backward), Snapshot(model, inventory, inputs) as snapshot:
        constants = Constants(model, inventory, cast_to)
        tracer = Tracer(
            model, inventory, snapshot, constants, Backward() if backward else None, progress.update
        )
        output = tracer.forward(*_copy_inputs((tuple(args), dict(kwargs or {}))))
        findings += _lost_pin_findings(model)
        if backward and tracer.failure is None:
            progress.set_description("audit, backward", refresh=False)
            findings += _gradient_findings(tracer, output, copies)
    findings += [*tracer.findings, *constants.findings()]

    raised = None
    if failure := tracer.failure:
        traceback.clear_frames(failure.error.__traceback__)  # They hold activations.
        raised = Raised(
            failure.error, failure.where or "", failure.op, failure.operands, failure.in_backward
        )
        if finding := failure.finding():
            findings.append(finding)
            if finding.code == "dtype-mismatch" and _cuda_region_turned_itself_off():
                used = device_types([*inputs, *(held.tensor for held in inventory.all)])
                findings.append(_findings.autocast_turned_off(used))

    unique: dict[tuple[str, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: CODES.index(finding.code)):
        unique.setdefault((finding.code, finding.where), finding)
    return Report(list(unique.values()), list(tracer.rows.values()), _autocast.enabled(), raised)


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


def _copy_inputs(inputs: Any) -> Any:
    """Copies that the model may write to, and whose gradients reach nothing of the caller's."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:  # Attention asks whether `query is key`.
            needs_grad = tensor.requires_grad and torch.is_grad_enabled()
            if tensor.is_leaf:
                copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            else:
                copies[id(tensor)] = tensor.detach().requires_grad_(needs_grad).clone()
        return copies[id(tensor)]

    return map_tensors(copy, inputs)


@contextlib.contextmanager
def _grad_mode(backward: bool) -> Iterator[None]:
    leaves_inference = backward and torch.is_inference_mode_enabled()
    with (
        torch.inference_mode(False) if leaves_inference else contextlib.nullcontext(),
        torch.set_grad_enabled(backward),
    ):
        yield


@contextlib.contextmanager
def _eager() -> Iterator[None]:
    """Run compiled modules uncompiled. There are none unless the compiler has been imported."""
    compiles = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext():
        yield


def _lost_pin_findings(model: nn.Module) -> list[Finding]:
    return [_findings.pin_lost(name, *dtypes) for name, dtypes in _lost_pins(model).items()]


def _cache_state(weight: Tensor) -> str | None:
    """What is wrong with autocast's cached copy of `weight`: it is "stale", or "detached"."""
    copy = _autocast.cached_copy(weight) if is_plain(weight) else None
    if copy is None:
        return None
    fresh = weight.detach().to(copy.dtype)
    if not torch.equal(copy.detach().view(torch.int16), fresh.view(torch.int16)):  # NaN too.
        return "stale"
    return None if copy.requires_grad else "detached"


def _gradient_findings(
    tracer: Tracer, output: Any, copies: dict[Held, str | None]
) -> list[Finding]:
    trainable = [h for h in copies if isinstance(h.tensor, nn.Parameter) and h.tensor.requires_grad]
    gradients = tracer.backward(roots_of(output), [held.tensor for held in trainable])
    if gradients is None:
        return []
    findings = []
    for held, gradient in zip(trainable, gradients, strict=True):
        if gradient is None:
            cause = "cut off" if held in tracer.used else "unused"
            findings.append(_findings.no_gradient(held.name, cause))
        elif copies[held] == "detached":
            findings.append(_findings.no_gradient(held.name, "cached"))
    return findings


def _cuda_region_turned_itself_off() -> bool:
    """Or so it seems: torch leaves nothing to tell it from a region with `enabled=False`."""
    return _autocast.in_region() and not _autocast.enabled() and not torch.cuda.is_available()
