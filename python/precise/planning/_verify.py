"""Running the model under some steps, and mending what the survey could not foresee."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from torch import nn

from .._core.tensors import dtype_name
from .._trace import is_narrow
from ._apply import convert, tensors_of
from ._fused import FAST_PATHS
from ._observe import PRODUCT, Observations
from ._options import Options
from ._rules import ANY
from ._runs import Crash, Runs, twin
from ._steps import HEADROOM, Step, fold

_MOST_REPAIRS = 8
# A module gains enough from running unguarded if it has this many ops, or this many repeats.
_MANY_OPS, _MANY_REPEATS = 8, 4


@dataclasses.dataclass
class Outcome:
    """Steps that have been run.

    Attributes:
        trusted: See Note [A guard for each call].
        peaks: The largest value at each place that stays narrow.
        obstacle: What spoils the output, if something does.
    """

    steps: list[Step]
    error: float
    trusted: dict[str, int] = dataclasses.field(default_factory=dict)
    peaks: dict[str, float] = dataclasses.field(default_factory=dict)
    obstacle: str | None = None


def run_plainly(runs: Runs) -> tuple[Observations, list[Step], set[str]]:
    """The plain cast, with only the steps that it needs to run at all.

    Returns what was seen, those steps, and the names of the tensors that end in 16 bits.
    """
    steps: list[Step] = []
    for _ in range(_MOST_REPAIRS):
        model, seen = _converted(runs, steps, None)
        try:
            for batch in runs.batches:
                runs.run(model, batch)
        except Exception as error:
            if not (more := _narrow_inputs(runs.model, seen, steps, error)):
                raise RuntimeError(
                    f"plan: {seen.culprit or 'the model'} does not run in {dtype_name(runs.dtype)}:"
                    f" {error}\nPass it to precise.widen, and plan again."
                ) from error
            steps += more
        else:
            rounded = {name for name, t in tensors_of(model).items() if is_narrow(t.dtype)}
            return seen, [*steps, *seen.repairs], rounded
    raise RuntimeError(f"plan: too many modules do not run in {dtype_name(runs.dtype)}")


def measure(runs: Runs, steps: Sequence[Step], trusted: dict[str, int]) -> float:
    """The error of the model just as `Plan.apply` leaves it."""
    model = twin(runs.model)
    convert(model, runs.dtype, steps, trusted)
    try:
        return runs.error(model)
    except Crash:
        return math.inf


class Verifier:
    def __init__(self, runs: Runs, plain: Observations, options: Options) -> None:
        self._runs, self._plain, self._options = runs, plain, options

    def run(self, steps: Sequence[Step], *, repair: bool) -> Outcome:
        steps = list(dict.fromkeys(steps))
        for attempt in range(_MOST_REPAIRS):
            model, seen = _converted(self._runs, steps, self._plain)
            try:
                error = self._runs.error(model)
            except Crash as crash:
                error, cause = math.inf, crash.args[0]
                obstacle: str | None = f"{seen.culprit or 'the model'} raises {cause!r}"
                more = _narrow_inputs(self._runs.model, seen, steps, cause)
            else:
                obstacle, more = self._mend(seen, steps, error) if repair else (None, [])
            del model
            steps += [step for step in seen.repairs if step not in steps]
            if not more or attempt == _MOST_REPAIRS - 1:
                break
            steps += more
        # A cast that follows its neighbours' dtype turns out not to need its step.
        used = seen.widened | seen.repairs.keys()
        steps = [s for s in steps if s.kind != "compute" or s in used or error == math.inf]
        peaks = {f"a cast in {site[0] or 'the model'}": p for site, p in seen.cast_peaks.items()}
        return Outcome(steps, error, self._trusted(seen, steps), peaks, obstacle)

    def _mend(
        self, seen: Observations, steps: list[Step], error: float
    ) -> tuple[str | None, list[Step]]:
        """What is wrong with a run, and steps that may put it right."""
        options, dtype = self._options, dtype_name(self._runs.dtype)
        # These casts are made only by a 16-bit model.
        casts = [
            Step("compute", module, op=name, why=f"it casts up to {peak:,.6g} to {dtype}")
            for (module, name, _), peak in seen.cast_peaks.items()
            if peak * HEADROOM > options.limit
        ]
        if casts := [step for step in dict.fromkeys(casts) if step not in steps]:
            return None, casts
        site = next((site for site in seen.broken if not options.ledger.sites.get(site)), None)
        if site is None or error < math.inf:
            return None, []
        module, name, _ = site
        what = "a product" if name == PRODUCT else f"`{name}`"
        why = f"{what} in {module or 'the model'} is not finite in {dtype}"
        family = _family(self._runs.model, module)
        keys = [option.key for option in options.all.values() if option.key.kind == "compute"]
        # From the op itself, to all of its module's, to ever larger modules.
        remedies = [
            [Step("compute", m, op=name, why=why) for m in family if name != PRODUCT],
            [Step("compute", k.where, op=k.op, why=why) for k in keys if k.where in family],
        ]
        parts = module.split(".")
        for end in range(len(parts), -1, -1):
            around = _family(self._runs.model, ".".join(parts[:end]))
            remedies.append([options.widen(name, why) for name in around])
        for remedy in remedies:
            if more := [step for step in remedy if step not in steps]:
                both = [*steps, *more]
                price = sum(s.extra_bytes for s in both), sum(s.multiply_adds for s in both)
                if options.affords(*price):
                    return why, more
                needed = options.share(*price)
                name = more[0].where or "the model"
                return f"{why}, and widening {name} takes a budget of {needed:.2g}", []
        return why, []

    def _trusted(self, seen: Observations, steps: Sequence[Step]) -> dict[str, int]:
        """The modules that may run unguarded. Others cost little, or may have other branches."""
        modules = dict(self._runs.model.named_modules())
        repeats = Counter(map(fold, modules))
        busy = seen.guarded | {step.where for step in steps}
        # Generation may call a part of the model with float32 inputs that nothing has rounded.
        busy |= {name for name in seen.strict if not any(modules[name].named_children())}
        return {
            name: seen.most_wide[name] if name in seen.strict else ANY
            for name, count in seen.calls.items()
            if repeats[fold(name)] >= (2 if count >= _MANY_OPS else _MANY_REPEATS)
            and name not in busy
            and not isinstance(modules[name], FAST_PATHS)
            and all(tensor.dim() < 2 for tensor in modules[name].parameters(recurse=False))
        }


def _converted(
    runs: Runs, steps: Sequence[Step], plain: Observations | None
) -> tuple[nn.Module, Observations]:
    model, seen = twin(runs.model), Observations()
    seen.listen(convert(model, runs.dtype, steps, {}), steps, plain)
    return model, seen


def _family(model: nn.Module, name: str) -> list[str]:
    """The module, and its like in the other layers."""
    kind, folded = type(model.get_submodule(name)), fold(name)
    return [n for n, module in model.named_modules() if type(module) is kind and fold(n) == folded]


def _narrow_inputs(
    model: nn.Module, seen: Observations, steps: Sequence[Step], error: Exception
) -> list[Step]:
    """For a module that has raised an exception, which may check the dtype of its inputs."""
    if not seen.culprit or not seen.most_wide[seen.culprit]:
        return []
    why = f"given float32, it raises {type(error).__name__}"
    more = [Step("narrow", name, why=why) for name in _family(model, seen.culprit)]
    return [step for step in more if step not in steps]
