"""Checking values and gradients against a plain PyTorch reference run in float64."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core.nested import leaves_in, named_tensors
from ._call import Call
from ._check import Check, Mismatch, Verdict, unresolved
from ._comparisons import MANY, Comparisons, rearrangements
from ._discrete import compare_exactly
from ._precision import TARGETS, Precision, typical
from ._subject import BackwardError, Subject, random_weights, unravel, widen

_RANDOM_COTANGENTS = 3
# A kernel may lose this many times what the reference loses, by rounding in another order.
_MARGIN = 4


def bind_reference(
    reference: Callable[..., Any], fn: Callable[..., Any], args: tuple[Any, ...], call: Call
) -> Call:
    """The reference as a function of the same tensors as `call`, which is `fn`'s."""
    if isinstance(reference, torch.nn.Module):
        own = Call.bind(reference, args)
        shapes = {name: t.shape for name, t in zip(own.names, own.tensors, strict=True)}
        for name, tensor in zip(call.names, call.tensors, strict=True):
            if tensor.requires_grad and shapes.get(name) != tensor.shape:
                raise ValueError(
                    f"gradcheck: the reference module needs a parameter {name!r} of shape "
                    f"{tuple(tensor.shape)}, as fn has"
                )
        places = {name: k for k, name in enumerate(call.names)}
        extra = [k for k, name in enumerate(own.names) if name not in places]
        order = [places.setdefault(name, len(places)) for name in own.names]
        return Call(
            lambda tensors: own.function([tensors[k] for k in order]),
            list(places),
            call.tensors + [own.tensors[k].detach() for k in extra],
            call.arguments,
        )

    parameters = tuple(fn.parameters()) if isinstance(fn, torch.nn.Module) else ()
    if parameters and inspect.isfunction(reference):
        try:
            inspect.signature(reference).bind(*args, *parameters)
        except TypeError as error:
            raise TypeError(
                "gradcheck: a module's reference must be a module with the same parameter names, "
                f"or a function of the inputs followed by the {len(parameters)} parameters"
            ) from error
    own = Call.bind(reference, args + parameters)
    return replace(call, function=lambda tensors: own.function(tensors[: len(own.tensors)]))


def _converted(call: Call, dtype: torch.dtype) -> Call:
    def convert(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        wider = torch.promote_types(tensor.dtype, dtype)
        return tensor.detach().to(wider).requires_grad_(tensor.requires_grad)

    return replace(call, tensors=[convert(tensor) for tensor in call.tensors])


def _in_order_of(result: Any, call: Call) -> Call:
    """`call` with its outputs where `result` has those of the same keys, as in two dicts."""
    positions = [k for k, leaf in enumerate(leaves_in(result)) if isinstance(leaf, Tensor)]
    places = dict(zip((path for path, _ in named_tensors(result)), positions, strict=True))

    def function(tensors: Sequence[Tensor]) -> Any:
        own = call.function(tensors)
        named = dict(named_tensors(own))
        if not named.keys() <= places.keys():
            return own
        placed = {places[path]: tensor for path, tensor in named.items()}
        return [placed.get(position) for position in range(positions[-1] + 1)]

    return replace(call, function=function)


class Oracle:
    """The reference twice: in float64 for the truth, and as given for what rounding costs."""

    def __init__(self, exact: Subject, rounded: Subject, notes: Sequence[str] = ()) -> None:
        self.exact, self.rounded, self.notes = exact, rounded, list(notes)

    @classmethod
    def run(cls, call: Call, subject: Subject) -> "Oracle":
        call = _in_order_of(subject.result, call)
        exact = Subject(_converted(call, torch.float64), positions=subject.positions)
        got, wanted = ([tuple(o.shape) for o in s.base.outputs] for s in (exact, subject))
        if got != wanted:
            raise ValueError(f"gradcheck: fn returns shapes {wanted}, but the reference {got}")
        try:
            rounded = Subject(call, positions=subject.positions)
            rounded.backward(torch.zeros_like(rounded.values), rounded.slots)
        except (RuntimeError, BackwardError):
            rounded = Subject(_converted(call, torch.float32), positions=subject.positions)
            note = "the reference does not run at fn's dtype, so its loss was measured in float32"
            return cls(exact, rounded, [note])
        return cls(exact, rounded)

    def derivative(self, weights: Tensor) -> "Oracle":
        try:
            return Oracle(self.exact.derivative(weights), self.rounded.derivative(weights))
        except BackwardError as error:
            raise ValueError(f"gradcheck: the reference's backward raised {error}") from error


def _compare(got: Tensor, exact: Tensor, rounded: Tensor, precision: Precision) -> Comparisons:
    """Compare `[trials, elements]` tables, allowing what `rounded` lost against `exact`."""
    loss = (rounded - exact).abs()
    known = loss.isfinite()
    loss = loss.where(known, 0.0).amax(0)
    # One element's loss can be small by luck, so the upper quartile of all is allowed too.
    common = loss.kthvalue(math.ceil(0.75 * len(loss))).values
    # And the result's last roundings: the 16-bit formats store sums that were made in float32.
    relative = 2 * precision.eps if precision.is_16_bit else precision.slack
    bound = _MARGIN * (loss + common) + relative * (exact.abs().nan_to_num(0, 0) + typical(exact))
    bound += precision.subnormal

    # Where the reference is itself non-finite, a difference proves nothing.
    agrees = (got == exact) | ((got - exact).abs() <= bound)
    bound = bound.masked_fill(~known & ~agrees, math.inf)
    element = torch.arange(got.shape[1], device="cpu").repeat(len(got))
    output = torch.full_like(element, MANY)
    return Comparisons(element, output, got.flatten(), exact.flatten(), bound.flatten())


def _judge(
    name: str, shape: torch.Size, table: Comparisons, precision: Precision, *, gradient: bool
) -> Check:
    size, target = shape.numel(), precision.target
    excess, resolutions = table.excess(), table.resolutions()
    resolution = float(resolutions.min())
    aside = table.count(table.bound.isinf())
    verdict: Verdict = "inconclusive"
    mismatch = None
    if excess.max() > 1:
        # From the first trial if possible, since that is the one that the report exposes.
        row = int((excess[:size] if excess[:size].max() > 1 else excess).argmax())
        values = (float(column[row]) for column in (table.analytic, table.expected, table.bound))
        analytic, expected, bound = values
        index = unravel(row % size, shape)
        mismatch = Mismatch(name, index, None, analytic, expected, bound, table.pattern(shape))
        what = "gradient" if gradient else "value"
        verdict, reason = "fail", f"the {what} differs from the reference's"
    elif 2 * aside > size:
        reason = "the reference is non-finite at most elements"
    elif resolution <= target:
        verdict, reason = "pass", ""
    elif (table.expected.abs() <= 2.0**-20 * table.bound)[table.bound.isfinite()].all():
        # Zero but for float64's own rounding, which is far below that of the kernel's dtype.
        verdict, reason, resolution = "pass", "zero, as it should be", 0.0
    else:
        reason = unresolved(resolution, target)
    return Check(
        name=name,
        verdict=verdict,
        method="reference",
        reason=reason,
        resolution=resolution,
        target=target,
        elements=size,
        checked=size,
        resolved=table.count(resolutions <= target),
        set_aside=aside,
        analytic=table.analytic[:size].clone().view(shape),
        expected=table.expected[:size].clone().view(shape),
        bound=table.bound[:size].clone().view(shape),
        mismatch=mismatch,
    )


def check_values(subject: Subject, oracle: Oracle, generator: torch.Generator) -> list[Check]:
    """Compare every output, with a gradient or without. Those that cannot be go in the notes."""
    checks = []
    inputs = {subject.call.tensors[slot].dtype for slot in subject.slots}
    outputs, exacts, roundeds = (s.every_output() for s in (subject, oracle.exact, oracle.rounded))
    for position, got in sorted(outputs.items()):
        name, exact, rounded = f"outputs[{position}]", exacts.get(position), roundeds.get(position)
        if exact is None or rounded is None:
            oracle.notes.append(f"{name} is not checked: the reference does not return it")
        elif got.numel() != exact.numel() or got.numel() != rounded.numel():
            shapes = f"{list(got.shape)}, and the reference's {list(exact.shape)}"
            oracle.notes.append(f"{name} is not checked: its shape is {shapes}")
        elif got.numel():
            precision = Precision.of(*inputs, *({got.dtype} & TARGETS.keys()))
            if got.dtype in TARGETS:
                table = _compare(
                    widen(got)[None], widen(exact)[None], widen(rounded)[None], precision
                )
                checks.append(_judge(name, got.shape, table, precision, gradient=False))
            elif got.is_floating_point():
                oracle.notes.append(f"{name} is not checked: it is {got.dtype}")
            else:
                checks.append(
                    compare_exactly(position, got, rounded, oracle.exact, precision, generator)
                )
    return checks


def check_gradients(
    subject: Subject, oracle: Oracle, weights: Tensor, generator: torch.Generator
) -> list[Check]:
    """Compare each gradient for `weights` and for a few more cotangents."""
    trials = [weights, -weights.abs()]  # One sign throughout, so that sums do not cancel.
    # Along the output, a term that a normalisation's elements share cancels all the rest.
    trials.append(weights.abs() * oracle.exact.values.nan_to_num().sign())
    trials += [random_weights(subject.size, generator) for _ in range(_RANDOM_COTANGENTS - 1)]
    names = [subject.call.names[slot] for slot in subject.slots]
    shapes = {subject.call.names[k]: subject.call.tensors[k].shape for k in subject.slots}

    def gradients(source: Subject) -> tuple[dict[str, Tensor], set[str]]:
        rows = [source.backward(trial, source.slots) for trial in trials]
        tables, missing = {}, set()
        for name, column in zip(names, zip(*rows, strict=True), strict=True):
            zeros = weights.new_zeros(shapes[name].numel())
            tables[name] = torch.stack([zeros if g is None else g for g in column])
            if column[0] is None:
                missing.add(name)
        return tables, missing

    got, missing = gradients(subject)
    try:
        (exact, _), (rounded, _) = gradients(oracle.exact), gradients(oracle.rounded)
    except BackwardError as error:
        raise ValueError(f"gradcheck: the reference's backward raised {error}") from error

    checks = []
    for name, slot in zip(names, subject.slots, strict=True):
        precision = subject.precision(slot)
        table = _compare(got[name], exact[name], rounded[name], precision)
        if table.excess().max() > 1:
            table.undone = {k: v.flatten() for k, v in rearrangements(got, name, shapes).items()}
        check = _judge(name, shapes[name], table, precision, gradient=True)
        if (mismatch := check.mismatch) is not None:
            if name in missing:
                mismatch = replace(mismatch, pattern="no gradient")
                reason = "it moves the result but gets no gradient"
                check = replace(check, reason=reason, mismatch=mismatch)
            elif got[name].any() and (got[name] == got[name][0]).all():
                mismatch = replace(mismatch, pattern="ignores grad_output")
                check = replace(check, mismatch=mismatch)
        checks.append(check)
    return checks
