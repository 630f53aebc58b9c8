"""The order of the checks, and the verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ._call import Call
from ._check import Check, Verdict
from ._graph import outside_leaves
from ._numerical import check_numerically
from ._precision import Precision
from ._reference import Oracle, check_gradients, check_values
from ._report import Report
from ._rules import Inspection
from ._subject import BackwardError, Subject, random_weights

# At order 2 the function is the backward, whose inputs were the subject of these at order 1.
_FIRST_ORDER_RULES = {"keeps_inputs", "needs_input_grad"}


class Run:
    """The findings of one call of `gradcheck`, as they come in."""

    def __init__(self, skip: set[str], on_call: Callable[[], object]) -> None:
        self.error: BaseException | None = None
        self._skip, self._on_call = skip, on_call
        self._generator = torch.Generator().manual_seed(0)
        self._checks: dict[str, Check] = {}
        self._broken: dict[str, str] = {}
        self._notes: list[str] = []
        self._unseen: list[str] = []
        self._grad_outputs: tuple[Tensor, ...] = ()
        self._calls = 0
        self._blocked = False

    def check(self, call: Call, reference: Call | None, order: int) -> None:
        if not any(tensor.requires_grad for tensor in call.tensors):
            self._block("no input requires grad: call requires_grad_() on those to be checked")
            return
        subject = Subject(call, on_call=self._count)
        if not self._admit(subject, "fn", finite=reference is None):
            return
        self._note_scope(subject, reference is not None, order)
        oracle = None if reference is None else Oracle.run(reference, subject)
        if oracle is not None:
            self._add(check_values(subject, oracle, self._generator))
            self._notes += oracle.notes
        weights = random_weights(subject.size, self._generator)
        if oracle is not None or order == 2:
            self._grad_outputs = tuple(subject.base.cotangents(weights))

        stage = "backward"
        try:
            self._check_backward(subject, oracle, weights, order=1)
            if order == 1 or self._verdict() == "fail":
                return
            stage = "double backward"
            subject = subject.derivative(weights)
            if self._admit(subject, "the backward", finite=oracle is None):
                oracle = None if oracle is None else oracle.derivative(weights)
                weights = random_weights(subject.size, self._generator)
                self._check_backward(subject, oracle, weights, order=2)
        except BackwardError as error:
            self._notes.append(f"the {stage} raised {error}")
            self.error = error.__cause__

    def report(self) -> Report:
        return Report(
            self._verdict(),
            self._checks,
            tuple(self._notes),
            self._calls,
            self._grad_outputs,
            tuple(self._broken.items()),
            (*_unseen_elements([*self._checks.values()]), *dict.fromkeys(self._unseen)),
        )

    def _count(self) -> None:
        self._calls += 1
        self._on_call()

    def _block(self, note: str) -> None:
        self._notes.append(note)
        self._blocked = True

    def _admit(self, subject: Subject, what: str, *, finite: bool) -> bool:
        """Whether a function can be checked at all. If not, notes why."""
        if not subject.slots or not subject.size:
            self._block(f"nothing to check: {what} has no floating-point elements in or out")
            return False
        values = subject.values
        broken = (~values.isfinite()).nonzero()[:, 0]
        if finite and (values.isnan().any() or 2 * len(broken) > subject.size):
            output, index = subject.locate(int(broken[0]))
            self._block(
                f"{what} returns {len(broken)} non-finite values, first {float(values[broken[0]])} "
                f"in output {output} at index {list(index)}: choose inputs inside its domain and "
                "the dtype's range, or give a reference"
            )
            return False

        # Atomics reorder sums, which is only more rounding noise. Anything larger is randomness.
        eps = Precision.of(*subject.dtypes).eps
        tolerance = 2 * eps * float(values.nan_to_num(0, 0, 0).abs().mean())
        for _ in range(2):
            again = subject.evaluate()
            if again is None or not torch.allclose(
                again.values(), values, rtol=2 * eps, atol=tolerance, equal_nan=True
            ):
                self._block(
                    f"{what} is non-deterministic: two calls with the same inputs gave different "
                    "results. Seed it inside fn, or put a module in eval() mode"
                )
                return False
        if finite and len(broken):
            self._unseen.append(f"the {len(broken)} infinite values that {what} returns")
            subject.ignore_infinities()
        return True

    def _note_scope(self, subject: Subject, has_reference: bool, order: int) -> None:
        if constant := [k for k, output in subject.others.items() if output.is_floating_point()]:
            self._notes.append(
                f"outputs {constant} do not require grad: their gradients are not checked"
            )
        call = subject.call
        arguments = list(zip(call.names, call.tensors, strict=True))[: call.arguments]
        if fixed := [n for n, t in arguments if t.is_floating_point() and not t.requires_grad]:
            self._unseen.append(f"the gradients of inputs that do not require grad: {_some(fixed)}")
        if shapes := [str(list(leaf.shape)) for leaf in outside_leaves(subject.base)]:
            self._unseen.append(
                "the gradients of tensors that fn uses but that are not among its inputs, of "
                f"shapes {_some(shapes)}"
            )
        if not has_reference:
            self._unseen.append("whether the forward is right (give a reference)")
        if order == 1:
            self._unseen.append("the double backward (pass order=2)")
        if self._skip:
            self._unseen.append(f"the skipped rules: {', '.join(sorted(self._skip))}")

    def _check_backward(
        self, subject: Subject, oracle: Oracle | None, weights: Tensor, *, order: int
    ) -> None:
        inspection = Inspection(subject, weights)
        skip = self._skip if order == 1 else self._skip | _FIRST_ORDER_RULES
        for rule, how in inspection.broken(skip).items():
            self._broken[rule] = how if order == 1 else f"in the double backward, {how}"
        if not inspection.can_retain:
            self._unseen.append("a second run of the backward: it refuses retain_graph=True")
        if oracle is None:
            checks = check_numerically(subject, self._generator)
        else:
            checks = check_gradients(subject, oracle, weights, self._generator)
        self._add(checks, "" if order == 1 else " (order 2)")

    def _add(self, checks: Sequence[Check], suffix: str = "") -> None:
        for check in checks:
            name = check.name + suffix
            mismatch = check.mismatch and replace(check.mismatch, input=name)
            self._checks[name] = replace(check, name=name, mismatch=mismatch)

    def _verdict(self) -> Verdict:
        verdicts = {check.verdict for check in self._checks.values()}
        if self.error is not None or self._broken or "fail" in verdicts:
            return "fail"
        return "inconclusive" if self._blocked or "inconclusive" in verdicts else "pass"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _unseen_elements(checks: Sequence[Check]) -> list[str]:
    """A pass bounds an error of scale in each tensor, which says less about single elements."""
    checks = [check for check in checks if check.resolution > 0]
    blurred = [check for check in checks if check.resolved < check.elements]
    if not blurred:
        return []
    count = sum(check.elements - check.resolved for check in blurred)
    total = sum(check.elements for check in checks)
    return [
        f"an error in just a few of the {count} elements, of {total}, that were not resolved one "
        f"by one (in {_some([check.name for check in blurred])})"
    ]
