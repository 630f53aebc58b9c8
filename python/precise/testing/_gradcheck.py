"""The entry point: argument checks, the order of the checks, and the verdict."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ._numerical import check_numerically
from ._precision import TARGETS, Precision
from ._reference import Oracle, bind_reference, check_gradients, check_values
from ._report import Check, GradcheckError, Report, Verdict
from ._subject import BackwardError, Call, Subject, random_weights


def gradcheck(
    fn: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    reference: Callable[..., Any] | None = None,
    order: int = 1,
    raise_exception: bool = True,
) -> Report:
    """Check `fn`'s backward at the dtype and on the device of its inputs, with no tuning.

    A pass means that the gradients agree with the oracle, and that scaling any one of them by 1%
    (float32), 5% (float16), 20% (bfloat16) or 0.01% (float64) would have been noticed. `fn` runs
    on copies, so the inputs, their `.grad`, a module's state and torch's random generators are
    left as they were.

    Args:
        fn: A function, `Function.apply`, custom op or module. A module's parameters are checked.
        inputs: A tensor, or a tuple or list of positional arguments of any kind. The tensors among
            them that require grad are checked, however they are nested.
        reference: The same computation in plain PyTorch. It is run in float64, and values and
            gradients are compared element by element. For a module, give a module with the same
            parameter names, or a function of the inputs followed by the parameters. Without a
            reference, the oracle is finite differences.
        order: 2 checks the double backward as well.
        raise_exception: Whether a verdict other than a pass raises.

    Returns:
        A report whose `verdict` is `"pass"`, `"fail"` or `"inconclusive"`. It is truthy only on a
        pass. Print it, or call its `plot()`.

    Raises:
        AssertionError: If the verdict is not a pass. Its `report` attribute is the report.

    Example:
        >>> x = torch.randn(8, dtype=torch.bfloat16, requires_grad=True)
        >>> precise.testing.gradcheck(torch.sin, x).verdict
        'pass'
    """
    if not callable(fn):
        raise TypeError(f"gradcheck: fn must be callable, got {type(fn).__name__}")
    if reference is not None and not callable(reference):
        raise TypeError(f"gradcheck: reference must be callable, got {type(reference).__name__}")
    if order not in (1, 2):
        raise ValueError(f"gradcheck: order must be 1 or 2, got {order!r}")
    if not isinstance(inputs, Tensor | tuple | list):
        raise TypeError(
            "gradcheck: inputs must be a tensor, or a tuple or list of fn's positional "
            f"arguments, got {type(inputs).__name__}"
        )
    args = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    call = Call.bind(fn, args)
    _check_tensors(call)
    reference_call = None if reference is None else bind_reference(reference, fn, args, call)

    run = _Run()
    with _isolated(call.tensors):
        run.check(call, reference_call, order)
    report = run.report()
    if raise_exception and not report:
        raise GradcheckError(report) from run.error
    return report


def _check_tensors(call: Call) -> None:
    for name, tensor in zip(call.names, call.tensors, strict=True):
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"gradcheck: {name} is not initialised yet; call the module once")
        if not tensor.requires_grad:
            continue
        if tensor.dtype not in TARGETS:
            raise TypeError(
                f"gradcheck: {name} is {tensor.dtype}, but only float16, bfloat16, float32 and "
                "float64 can be checked (pass a complex tensor as its torch.view_as_real)"
            )
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise TypeError(f"gradcheck: {name} must be a dense tensor that holds data")


@contextmanager
def _isolated(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Turn autograd on, and restore the random generators afterwards."""
    devices = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


@dataclass
class _Run:
    """The findings of one call of `gradcheck`, as they come in."""

    checks: dict[str, Check] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    subjects: list[Subject] = field(default_factory=list)
    grad_outputs: tuple[Tensor, ...] = ()
    blocked: bool = False
    error: BaseException | None = None

    def check(self, call: Call, reference: Call | None, order: int) -> None:
        if not any(tensor.requires_grad for tensor in call.tensors):
            self._block("no input requires grad: call requires_grad_() on those to be checked")
            return
        generator = torch.Generator().manual_seed(0)
        subject = Subject(call)
        if not self._admit(subject, "fn", finite=reference is None):
            return
        if subject.unchecked:
            self.notes.append(f"outputs {subject.unchecked} do not require grad: not checked")
        oracle = None if reference is None else Oracle.run(reference, subject)
        if oracle is not None:
            self.notes += oracle.notes
            self._add(check_values(subject, oracle))
        weights = random_weights(subject.size, generator)
        if oracle is not None or order == 2:
            self.grad_outputs = tuple(subject.base.cotangents(weights))

        stage = "backward"
        try:
            self._add(_gradients(subject, oracle, weights, generator))
            if order == 1 or self._verdict() == "fail":
                return
            stage = "double backward"
            subject = subject.derivative(weights)
            if self._admit(subject, "the backward", finite=oracle is None):
                oracle = None if oracle is None else oracle.derivative(weights)
                weights = random_weights(subject.size, generator)
                self._add(_gradients(subject, oracle, weights, generator), " (order 2)")
        except BackwardError as error:
            self.notes.append(f"the {stage} raised {error}")
            self.error = error.__cause__

    def _block(self, note: str) -> None:
        self.notes.append(note)
        self.blocked = True

    def _admit(self, subject: Subject, what: str, *, finite: bool) -> bool:
        """Whether a function can be checked at all. If not, notes why."""
        self.subjects.append(subject)
        if not subject.slots or not subject.size:
            self._block(f"nothing to check: {what} has no floating-point elements in or out")
            return False
        values = subject.values
        broken = (~values.isfinite()).nonzero()[:, 0]
        if finite and len(broken):
            output, index = subject.locate(int(broken[0]))
            self._block(
                f"{what} returns {len(broken)} non-finite values, first {float(values[broken[0]])} "
                f"in output {output} at index {list(index)}: choose inputs inside its domain and "
                "the dtype's range, or give a reference"
            )
            return False

        # Atomics reorder sums, which is only more rounding noise. Anything larger is randomness.
        eps = Precision.of(*(output.dtype for output in subject.base.outputs)).eps
        tolerance = 2 * eps * float(values.nan_to_num(0, 0, 0).abs().mean())
        for _ in range(2):
            again = subject.repeat()
            if again is None or not torch.allclose(
                again.values(), values, rtol=2 * eps, atol=tolerance, equal_nan=True
            ):
                self._block(
                    f"{what} is non-deterministic: two calls with the same inputs gave different "
                    "results. Seed it inside fn, or put a module in eval() mode"
                )
                return False
        return True

    def _add(self, checks: Sequence[Check], suffix: str = "") -> None:
        for check in checks:
            name = check.name + suffix
            mismatch = check.mismatch and replace(check.mismatch, input=name)
            self.checks[name] = replace(check, name=name, mismatch=mismatch)

    def _verdict(self) -> Verdict:
        verdicts = {check.verdict for check in self.checks.values()}
        if self.error is not None or "fail" in verdicts:
            return "fail"
        return "inconclusive" if self.blocked or "inconclusive" in verdicts else "pass"

    def report(self) -> Report:
        calls = sum(subject.calls for subject in self.subjects)
        return Report(self._verdict(), self.checks, tuple(self.notes), calls, self.grad_outputs)


def _gradients(
    subject: Subject, oracle: Oracle | None, weights: Tensor, generator: torch.Generator
) -> list[Check]:
    if oracle is None:
        return check_numerically(subject, generator)
    return check_gradients(subject, oracle, weights, generator)
