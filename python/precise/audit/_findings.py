"""What each finding says. One function per kind, so that all the wording is in one place."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import torch

from .._trace import dtype_name, roundoff
from ._provenance import Breakage, Promotion

# Causes come before their effects, and wrong results before slow ones.
CODES = (
    "autocast-device",
    "device-mismatch",
    "dtype-mismatch",
    "pin-lost",
    "non-finite",
    "stale-weight",
    "rounded-constant",
    "drift",
    "no-gradient",
    "promotion",
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem.

    Attributes:
        code: Its kind, such as `"drift"`.
        where: The qualified name of the module or tensor; `""` is the model itself.
        message: What was seen.
        fix: What to do. For `"rounded-constant"` it is code to paste.
    """

    code: str
    where: str
    message: str
    fix: str


_USE_AUTOCAST = "Run the model inside `with precise.autocast(model):`"


def autocast_device(where: str, on: Iterable[str], used: Iterable[str]) -> Finding:
    return Finding(
        "autocast-device",
        where,
        f"Autocast is on for {_both(on)}, but the tensors are on {_both(used)}, so it casts "
        "nothing.",
        f"{_USE_AUTOCAST}, which takes the device from the model.",
    )


def autocast_turned_off(used: Iterable[str]) -> Finding:
    return Finding(
        "autocast-device",
        "",
        f"An autocast region is open, but not for {_both(used)}, where the tensors are. A region "
        "for cuda turns itself off on a machine without CUDA, like this one.",
        f"{_USE_AUTOCAST}, which takes the device from the model.",
    )


def dtype_mismatch(where: str, op: str, operands: Sequence[str], under_autocast: bool) -> Finding:
    if under_autocast:
        fix = (
            "Autocast leaves float64, integers, in-place ops and ops outside its lists alone. Cast "
            "one operand to the other's dtype with `.to(...)`."
        )
    else:
        fix = (
            f"{_USE_AUTOCAST}, or cast one operand to the other's dtype with `.to(...)`. Float64 "
            "and integer operands always need the cast."
        )
    message = f"{op} got operands of different dtypes: {_list(operands)}."
    return Finding("dtype-mismatch", where, message, fix)


def backward_dtype_mismatch(where: str, op: str, operands: Sequence[str]) -> Finding:
    return dataclasses.replace(
        dtype_mismatch(where, f"In backward, {op}", operands, under_autocast=False),
        fix="Backward runs outside the autocast region. Decorate the autograd.Function with "
        "`@precise.autocast_function()`, so that it runs under the state that forward had.",
    )


def device_mismatch(where: str, op: str, operands: Sequence[str]) -> Finding:
    return Finding(
        "device-mismatch",
        where,
        f"{op} got operands on different devices: {_list(operands)}.",
        "Move the inputs to the model's device. Keep a module's tensors as buffers or parameters, "
        "so that `model.to(device)` moves them, and create temporaries with `device=x.device`.",
    )


def promotion(where: str, seen: Promotion) -> Finding:
    narrow, wide = dtype_name(seen.narrow), dtype_name(seen.wide)
    return Finding(
        "promotion",
        where,
        f"{seen.op} mixes a {narrow} activation with {wide} {_both(seen.culprits)}, and the result "
        f"leaves the module as {wide}.",
        "Cast the result back with `.to(x.dtype)`, or decorate forward with "
        "`@precise.high_precision`. For SReLU, use `precise.nn.SReLU`.",
    )


def non_finite(where: str, seen: Breakage | None) -> Finding:
    fix = "Look for a division by zero, an overflow, or a log or root of a negative number."
    if seen is None:
        return Finding("non-finite", where, "It is the first module to give inf or NaN.", fix)
    if seen.culprit:
        fix = "Load it again. If a cast made it overflow, `precise.pin` it before the cast."
        return Finding("non-finite", where, f"{seen.culprit} holds inf or NaN.", fix)
    if seen.dtype == torch.float16:
        fix = f"float16 ends at 65504: use bfloat16, or `@precise.high_precision` here. {fix}"
    message = f"{seen.op} first gives inf or NaN, in {dtype_name(seen.dtype)}"
    operands = f", from {_list(seen.operands)}" if seen.operands else ""
    return Finding("non-finite", where, f"{message}{operands}.", fix)


def non_finite_gradient(where: str, node: str) -> Finding:
    return Finding(
        "non-finite",
        where,
        f"In backward, {node} turns finite gradients into inf or NaN.",
        "Look for a root, norm or log at zero, also in the branch that `torch.where` does not "
        "take, or for an overflow in float16.",
    )


def drift(where: str, error: float, coarsest: torch.dtype) -> Finding:
    return Finding(
        "drift",
        where,
        f"Its own error is {error:.2g}, which is {error / roundoff(coarsest):,.0f} times the "
        f"rounding of {dtype_name(coarsest)}.",
        "Decorate its forward with `@precise.high_precision`, take out its casts to "
        f"{dtype_name(coarsest)}, and `precise.pin` the tensors that it computes with.",
    )


def rounded_constant(
    name: str, cast_to: torch.dtype, harm: float, module: str | None, fix: str
) -> Finding:
    dtype = dtype_name(cast_to)
    if module is None:
        message = f"It has values that overflow {dtype}."
    elif harm == float("inf"):
        message = f"Rounded to {dtype}, it ruins what {module or 'the model'} computes."
    else:
        message = (
            f"Rounded to {dtype}, it puts a relative error of {harm:.2g} into what "
            f"{module or 'the model'} computes: {harm / roundoff(cast_to):,.0f} times the rounding "
            "itself."
        )
    return Finding("rounded-constant", name, message, fix)


def pin_lost(name: str, pinned: torch.dtype, found: torch.dtype | None) -> Finding:
    now = dtype_name(found) if found else "no parameter or buffer of its module"
    return Finding(
        "pin-lost",
        name,
        f"It is pinned to {dtype_name(pinned)}, but is now {now}.",
        "Find what bypassed `Module.to`: a write to `.data`, FSDP's `param_dtype` or "
        "`buffer_dtype`, or accelerate's `dtype=`. Then load the tensor's values again.",
    )


def no_gradient(name: str, cause: str) -> Finding:
    message, fix = {
        "unused": (
            "It is trainable, but forward never uses it.",
            "Use it in forward (is another parameter there in its place?), or freeze it with "
            "`requires_grad_(False)`.",
        ),
        "cut off": (
            "Forward uses it, but no gradient gets back to it.",
            "Look for `detach()`, `.data`, `no_grad`, a comparison, a result that is dropped, or "
            "an autograd.Function that takes it in a list or returns None for it.",
        ),
        "cached": (
            "Autocast cached a copy of it under no_grad, and that copy passes no gradient on.",
            "Call `torch.clear_autocast_cache()` after the no_grad block, or give that block an "
            "autocast region of its own.",
        ),
    }[cause]
    return Finding("no-gradient", name, message, fix)


def stale_weight(name: str) -> Finding:
    return Finding(
        "stale-weight",
        name,
        "It has changed since autocast cached its cast, so ops in this region use the old values.",
        "Leave the autocast region before `optimizer.step()` or any other update, call "
        "`torch.clear_autocast_cache()` after it, or open the region with `cache_enabled=False`.",
    )


def _both(names: Iterable[str]) -> str:
    return " and ".join(names)


def _list(operands: Sequence[str], limit: int = 6) -> str:
    more = [f"{len(operands) - limit} more"] if len(operands) > limit else []
    return "; ".join([*operands[:limit], *more])
