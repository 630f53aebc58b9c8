"""The rules of autograd that no comparison of derivatives shows.

A comparison gives the backward a fresh, contiguous `grad_output`, asks for every gradient and reads
the answer once. Training does none of these. So each rule runs the backward in one of training's
ways, and holds it to what it returned in the plain way.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._core.nested import tensors_in
from ._call import dense_and_real
from ._graph import Gradients, Key, Recording, bits, handwritten, record, saved_tensors
from ._precision import RESCALINGS, TARGETS, Precision
from ._subject import Subject, widen

Rule = Literal[
    "keeps_inputs",
    "keeps_grad_output",
    "keeps_saved_tensors",
    "repeatable",
    "strided_grad_output",
    "none_grad_output",
    "needs_input_grad",
]
RULES: tuple[Rule, ...] = get_args(Rule)

# Up to this many inputs, each is also tried as the only one that requires grad.
_ALONE = 8
# A node with more outputs than this gets None for several of them at once.
_NONE_PATTERNS = 4


def _with_gaps(tensor: Tensor, step: int, padding: int) -> Tensor:
    """A slice of wider rows, with NaN in the gaps."""
    if tensor.dim() == 0:
        return tensor.clone()
    width = step * tensor.shape[-1] + padding
    rows = tensor.new_full((*tensor.shape[:-1], width), math.nan)
    return rows[..., padding::step].copy_(tensor)


def _transposed(tensor: Tensor) -> Tensor:
    order = tuple(reversed(range(tensor.dim())))
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def _expanded(tensor: Tensor) -> Tensor:
    """Its first element with strides of 0, in memory enough for a kernel that ignores them."""
    memory = tensor.new_full((tensor.numel() + 1,), math.nan)
    memory[: min(1, tensor.numel())] = tensor.reshape(-1)[:1]
    return memory[0].expand(tensor.shape)


def _constant(tensor: Tensor) -> Tensor:
    return _expanded(tensor).clone(memory_format=torch.contiguous_format)


_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": _transposed,
    "every second element of a tensor": functools.partial(_with_gaps, step=2, padding=0),
    # 64 elements keep the first row aligned.
    "a slice of wider rows": functools.partial(_with_gaps, step=1, padding=64),
}


class _RunningStatistics(TorchFunctionMode):
    """Notes what is passed to torch's batch norms, which update it without saying so."""

    def __init__(self) -> None:
        super().__init__()
        self.passed: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(norm in getattr(func, "__name__", "") for norm in ("batch_norm", "instance_norm")):
            self.passed += [t for t in tensors_in((args, kwargs)) if not t.requires_grad]
        return func(*args, **(kwargs or {}))


class Inspection:
    """Holds one subject to the rules, and tells it if its graphs cannot be used twice.

    Raises:
        BackwardError: If the backward raises even in the plain way.
    """

    def __init__(self, subject: Subject, weights: Tensor) -> None:
        self.subject, self.weights = subject, weights
        self.can_retain = True
        copies = subject.copies(subject.leaves)
        self._graph = subject.again(copies=copies)
        self._nodes = handwritten(self._graph)

        held = list(zip(subject.call.names, copies, strict=True))[: subject.call.arguments]
        outputs = zip(subject.positions, self._graph.outputs, strict=True)
        held += [(f"outputs[{position}]", output) for position, output in outputs]
        for (_, name), node in self._nodes.items():
            held += [(f"saved tensor {k} of {name}", t) for k, t in enumerate(saved_tensors(node))]
        before = [bits(tensor) for _, tensor in held]
        self._plain = record(self._graph, weights, subject.slots, retain_graph=True)
        self._changed = [
            name
            for (name, tensor), old in zip(held, before, strict=True)
            if not torch.equal(bits(tensor), old)
        ]
        if self._plain.error is not None:
            # torch refuses retain_graph to a compiled backward that has once run without it.
            self.can_retain, self._changed, self._plain = False, [], self._record()
        if self._plain.error is not None:
            raise self._plain.error

    def broken(self, skip: Collection[str]) -> dict[str, str]:
        """How each rule that is broken was broken."""
        self.subject.single_use = bool(self._changed) or not self.can_retain or "repeatable" in skip
        found = {rule: getattr(self, f"_{rule}")() for rule in RULES if rule not in skip}
        return {rule: message for rule, message in found.items() if message is not None}

    def _record(self, **options: Any) -> Recording:
        return record(self.subject.again(), self.weights, self.subject.slots, **options)

    def _keeps_inputs(self) -> str | None:
        call = self.subject.call
        copies = self.subject.copies(self.subject.leaves)
        before = [(copy._version, copy.grad_fn) for copy in copies]
        evaluation = self.subject.again(copies=copies)  # In torch 2.11, the nodes die with it.
        taken = {
            child
            for node in handwritten(evaluation).values()
            for child, _ in node.next_functions
            if child is not None
        }
        written = []
        for slot, (copy, (version, history)) in enumerate(zip(copies, before, strict=True)):
            is_argument = slot < call.arguments
            if not is_argument and not isinstance(call.tensors[slot], torch.nn.Parameter):
                continue  # A module's buffers are its own to update.
            # Inside a Function an in-place op counts the version up, but records no history.
            unrecorded = is_argument and history in taken and copy.grad_fn is history
            undeclared = unrecorded or copy._version == version
            if undeclared and not torch.equal(bits(copy), bits(call.tensors[slot])):
                written.append(slot)
        if written:
            copies = self.subject.copies(self.subject.leaves)
            with _RunningStatistics() as statistics:
                self.subject.again(copies=copies)
            excused = set(map(id, statistics.passed))
            written = [slot for slot in written if id(copies[slot]) not in excused]
        if not written:
            return None
        return (
            f"the forward writes to {', '.join(call.names[slot] for slot in written)} without "
            "telling autograd. Write to a copy, or declare it with ctx.mark_dirty or mutates_args"
        )

    def _keeps_grad_output(self) -> str | None:
        if not self._plain.overwriters:
            return None
        return (
            f"{self._plain.overwriters[0]} writes to its grad_output, which autograd may also "
            "hand to another branch, as after x + f(x). Write to a new tensor"
        )

    def _keeps_saved_tensors(self) -> str | None:
        if not self._changed:
            return None
        return (
            f"the backward writes to {' and '.join(self._changed[:2])}, which others may still "
            "read, and so it cannot run twice. Write to a new tensor"
        )

    def _repeatable(self) -> str | None:
        if problem := self._compare(self._plain, self._record(), allow_noise=False):
            return (
                f"the backward does not give the same result twice: after a second call of the "
                f"forward, {problem}. Look for memory that it does not initialise"
            )
        if self.subject.single_use:
            return None
        second = record(self._graph, self.weights, self.subject.slots, retain_graph=True)
        # A drift too small to report would still add up over the runs that follow.
        self.subject.single_use = second.error is not None or not all(
            torch.equal(bits(gradient), bits(second.gradients[slot]))
            for slot, gradient in self._plain.gradients.items()
        )
        if problem := self._compare(self._plain, second, allow_noise=False):
            return (
                f"the backward cannot run twice, as it must with retain_graph=True: the second "
                f"time, {problem}. Leave what is kept on ctx unchanged"
            )
        return None

    def _strided_grad_output(self) -> str | None:
        if not self._nodes:
            return None
        feed = self._plain.received
        trials = [(name, layout, self._plain) for name, layout in _LAYOUTS.items()]
        if not self._plain.overwriters:  # Nothing can write to an expanded tensor.
            constant = self._record(feed=feed, layout=_constant)
            trials.append(("expanded, as it is after sum()", _expanded, constant))
        for name, layout, expected in trials:
            if problem := self._compare(expected, self._record(feed=feed, layout=layout)):
                return (
                    f"when grad_output is {name}, {problem}. Follow its strides, or call "
                    "contiguous() on it"
                )
        return None

    def _none_grad_output(self) -> str | None:
        plain = self._plain.received
        for feed in _with_nones(plain):
            got = self._record(feed=feed)
            zeros = {
                key: tuple(
                    torch.zeros_like(full) if g is None and full is not None else g
                    for g, full in zip(got.received.get(key, fulls), fulls, strict=True)
                )
                for key, fulls in plain.items()
            }
            if problem := self._compare(self._record(feed=zeros), got):
                return (
                    f"when a grad_output is None, as for an output that the loss does not use, "
                    f"{problem}. Read None as zeros, or leave set_materialize_grads on"
                )
        return None

    def _needs_input_grad(self) -> str | None:
        subject = self.subject
        for slots in _subsets(subject.slots) if self._nodes else ():
            leaves = [leaf.detach() for leaf in subject.leaves]
            for slot in slots:
                leaves[slot].requires_grad_()
            evaluation = subject.attempt(leaves)
            if evaluation is None:  # As when fn takes a gradient of its own.
                continue
            got = record(evaluation, self.weights, slots)
            got.returned.clear()  # This graph has other nodes.
            if problem := self._compare(self._plain, got):
                names = [subject.call.names[slot] for slot in slots]
                which = ", ".join(names[:3]) + (f" and {len(names) - 3} more" * (len(names) > 3))
                return (
                    f"when only {which} require{'s' * (len(names) == 1)} grad, {problem}. Check "
                    "which entries of ctx.needs_input_grad are read, and what is saved for each"
                )
        return None

    @functools.cached_property
    def _rescaled(self) -> list[tuple[float, Recording]]:
        """Passes that differ from the plain one only in how they round."""
        subject = self.subject
        return [(c, record(subject.again(), c * self.weights, subject.slots)) for c in RESCALINGS]

    def _compare(
        self, expected: Recording, got: Recording, *, allow_noise: bool = True
    ) -> str | None:
        """What `got` did that it should not have; None if it agrees with `expected`."""
        for recording in (got, expected):
            if recording.error is not None:
                return f"{recording.running} raised {recording.error}"

        def differs(read: Callable[[Recording], Mapping[int, Tensor | None]]) -> int | None:
            plain = read(self._plain)
            wanted = read(expected)
            dtypes = {g.dtype for g in plain.values() if g is not None} | self.subject.dtypes
            precision = Precision.of(*(dtypes & TARGETS.keys()))
            # Where terms cancel, rounding is of the size of the terms. Sums are made in float32.
            floor = min(precision.slack, Precision.of(torch.float32).slack)
            floor *= max(map(_largest, plain.values()), default=0.0)
            for k, gradient in read(got).items():
                distance = _distance(wanted.get(k), gradient)
                size = max(_largest(plain.get(k)), _largest(wanted.get(k)))
                allowed = max(precision.slack, precision.target / 10) * size + floor
                if distance > allowed and allow_noise:
                    others = [(c, read(other).get(k)) for c, other in self._rescaled]
                    noise = [_distance(plain.get(k), g / c) for c, g in others if g is not None]
                    allowed += 4 * max(filter(math.isfinite, noise), default=0.0)
                if distance > allowed + precision.subnormal:
                    return k
            return None

        for key in got.returned:
            if key in expected.returned and differs(functools.partial(_returned, key)) is not None:
                return f"{key[1]} returns other gradients"
        if not got.returned and (slot := differs(lambda r: r.gradients)) is not None:
            outcome = "no" if got.gradients[slot] is None else "another"
            return f"{self.subject.call.names[slot]} gets {outcome} gradient"
        return None


def _returned(key: Key, recording: Recording) -> dict[int, Tensor | None]:
    return dict(enumerate(recording.returned.get(key, ())))


def _flat(gradient: Tensor | None) -> Tensor:
    if gradient is None or gradient.is_nested or not gradient.numel():
        return torch.zeros(1, dtype=torch.float64, device="cpu")
    return widen(dense_and_real(gradient))


def _largest(gradient: Tensor | None) -> float:
    return float(_flat(gradient).nan_to_num(0, 0, 0).abs().max())


def _distance(expected: Tensor | None, got: Tensor | None) -> float:
    """The largest difference, where `expected` is finite. None counts as zeros."""
    wanted = _flat(expected)
    difference = (_flat(got) - wanted).abs().nan_to_num(math.inf, math.inf)
    return float(difference.where(wanted.isfinite(), 0.0).max())


def _with_nones(received: Mapping[Key, Gradients]) -> Iterator[dict[Key, Gradients]]:
    """The nodes' gradients with one missing, with all but one missing, and with all missing."""
    count = min(_NONE_PATTERNS, max(map(len, received.values()), default=0))
    every = frozenset(range(count))
    patterns = [frozenset([k]) for k in every]
    patterns += [every - pattern for pattern in patterns] + [every]
    for missing in filter(None, dict.fromkeys(patterns)):
        yield {
            key: tuple(None if k % count in missing else g for k, g in enumerate(gradients))
            if len(gradients) > 1 or missing == every
            else gradients
            for key, gradients in received.items()
        }


def _subsets(slots: Sequence[int]) -> list[tuple[int, ...]]:
    """Few proper subsets, such that for any two slots one has the first and not the second."""
    subsets: list[tuple[int, ...]] = [(slot,) for slot in slots if 1 < len(slots) <= _ALONE]
    for bit in range((len(slots) - 1).bit_length()):
        subsets += [
            tuple(slot for k, slot in enumerate(slots) if k >> bit & 1 == side) for side in (0, 1)
        ]
    return list(dict.fromkeys(subsets))
