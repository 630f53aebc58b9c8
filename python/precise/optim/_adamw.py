"""AdamW on one fused op."""

import numbers
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from .._ops import _shards
from ._base import VERSION, VERSION_KEY, Compensating, Group, State, eager
from ._remainders import REMAINDER

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class _Batch(NamedTuple):
    """Parameters of one group that one call updates."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[State]
    ids: list[int]  # their positions among all of the optimizer's, which choose their noise


class AdamW(Compensating, torch.optim.AdamW):
    """:class:`torch.optim.AdamW` that gives 16-bit parameters the updates of float32 weights.

    A bfloat16 or float16 parameter gets a 16-bit remainder, and the two together are the float32
    weight that is updated. Wider parameters may share its group, and torch updates them.

    The arguments are those of :class:`torch.optim.AdamW`, but ``differentiable=True`` is refused.
    ``foreach``, ``fused`` and ``capturable`` concern the wider parameters: the step on 16-bit ones
    is always fused, and never waits for the device. Each group may also set these two.

    Args:
        state_dtype: The dtype of the moments of 16-bit parameters: ``torch.float32``, or by default
            ``torch.bfloat16``, to which they are rounded stochastically.
        seed: Chooses the noise of that rounding. torch's generators are not used.

    Example:
        >>> model = model.bfloat16()
        >>> optimizer = precise.optim.AdamW(model.parameters(), lr=1e-5)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        self._early = {}
        # torch's constructor adds the groups, and has no way to be given more defaults.
        self._own_defaults = {"state_dtype": state_dtype, "seed": seed, VERSION_KEY: VERSION}
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )

    def add_param_group(self, param_group: Group) -> None:
        self.defaults.update(vars(self).pop("_own_defaults", {}))
        super().add_param_group(param_group)
        params = self.param_groups[-1]["params"]
        if len(set(params)) != len(params):
            self.param_groups.pop()
            raise ValueError(f"{self._name}: a group holds a parameter twice; list each once")

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["state_dtype"] not in (None, torch.bfloat16, torch.float32):
            raise ValueError(
                f"{self._name}: state_dtype must be torch.bfloat16, torch.float32 or None, "
                f"but got {group['state_dtype']!r}"
            )
        if not (isinstance(group["seed"], int) and -(2**63) <= group["seed"] < 2**64):
            raise ValueError(
                f"{self._name}: seed must be an int of at most 64 bits, but got {group['seed']!r}"
            )

    @eager  # The step is one kernel already. Tracing it would add only time, and recompilations.
    def _update(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_capturing and not all(group["capturable"] for group in self.param_groups):
            raise RuntimeError(f"{self._name}: capturing a CUDA graph needs capturable=True")
        for group, (device, is_narrow, _), batch in self._batches():
            scale = None if grad_scale is None else grad_scale.to(device)
            # GradScaler adds up its devices' flags, but the count of steps needs 0 or 1.
            skip = None if found_inf is None else found_inf.to(device).ne(0).float()
            (_update_narrow if is_narrow else _update_wide)(group, batch, scale, skip)

    def _batches(self) -> list[tuple[Group, tuple[torch.device, bool, type], _Batch]]:
        """Finds all the work first, so that a parameter that is refused stops the whole step."""
        found, first = [], 0
        for group in self.param_groups:
            batches: dict[Any, _Batch] = defaultdict(lambda: _Batch([], [], [], []))
            keys = _moment_keys(group)
            for number, param in enumerate(group["params"], first):
                grad = param.grad
                if grad is None:
                    continue
                if grad.layout != torch.strided:
                    raise RuntimeError(
                        f"{self._name}: {self._label(param)} has a sparse gradient. "
                        "Use precise.optim.compensate(torch.optim.SparseAdam(...))."
                    )
                state, dtype = self.state.get(param), param.dtype
                if state is None or not _is_complete(state, keys, REMAINDER.get(dtype)):
                    state = self._complete(param, group)
                batch = batches[param.device, dtype in REMAINDER, type(param)]
                batch.params.append(param)
                batch.grads.append(grad)
                batch.states.append(state)
                batch.ids.append(number)
            found += [(group, kind, batch) for kind, batch in batches.items()]
            first += len(group["params"])
        return found

    def _complete(self, param: Tensor, group: Group) -> State:
        self._check_not_cast(param)
        state, dtype = self._start(param), _moment_dtype(param, group)
        state["step"] = _step_count(state.get("step", 0), param, group)
        for key in _moment_keys(group):
            state[key] = (
                state[key].to(dtype) if key in state else torch.zeros_like(param, dtype=dtype)
            )
        return state

    def _convert(self, param: Tensor, group: Group, saved: State) -> State:
        keys, dtype = _moment_keys(group), _moment_dtype(param, group)
        if missing := [key for key in ("step", *keys) if key not in saved]:
            raise self._misfit(f"{self._label(param)} has no {' and no '.join(missing)}")
        step = saved["step"]
        if not (step.numel() == 1 if isinstance(step, Tensor) else isinstance(step, numbers.Real)):
            raise self._misfit(f"step of {self._label(param)} must be one number")
        state = {key: self._copy_like(param, key, saved[key], dtype) for key in keys}
        if REMAINDER.get(param.dtype) in saved and saved["exp_avg"].dtype != dtype:
            # torch.distributed.checkpoint casts what it reads to the dtypes that it finds.
            raise self._misfit(
                f"it was saved with state_dtype={dtype}, but exp_avg of {self._label(param)} is "
                f"{saved['exp_avg'].dtype}. Make the optimizer with the same state_dtype."
            )
        return saved | state | {"step": _step_count(step, param, group).reshape(()).clone()}


def _moment_keys(group: Group) -> tuple[str, ...]:
    return _MOMENTS if group["amsgrad"] else _MOMENTS[:2]


def _is_complete(state: State, moments: tuple[str, ...], remainder: str | None) -> bool:
    """A quick test, for every parameter in every step. `_complete` deals with the rest."""
    if remainder is None:
        return len(state) == len(moments) + 1 and moments[-1] in state
    return moments[-1] in state and remainder in state and state[remainder].dtype == torch.int16


def _moment_dtype(param: Tensor, group: Group) -> torch.dtype:
    return (group["state_dtype"] or torch.bfloat16) if param.dtype in REMAINDER else param.dtype


def _step_count(count: Tensor | float, param: Tensor, group: Group) -> Tensor:
    """As in torch, a count stays on the CPU unless a kernel reads it."""
    on_device = param.dtype in REMAINDER or group["fused"] or group["capturable"]
    device = param.device if on_device else "cpu"
    return torch.as_tensor(count, dtype=torch.float32, device=device)


def _columns(group: Group, states: list[State]) -> list[list[Tensor]]:
    keys = _moment_keys(group)
    return [[state[key] for state in states] if key in keys else [] for key in _MOMENTS]


def _update_narrow(group: Group, batch: _Batch, scale: Tensor | None, skip: Tensor | None) -> None:
    params, grads, states, ids = batch
    device = params[0].device
    remainders = [state[REMAINDER[p.dtype]] for p, state in zip(params, states, strict=True)]
    tensors = [params, grads, remainders, *_columns(group, states)]
    offsets = [0] * len(params)
    if _shards.is_dtensor(params[0]):
        tensors[1] = list(map(_placed_like, grads, params))
        tensors = [list(map(_shards.local, column)) for column in tensors]
        offsets = list(map(_shards.shard_offset, params))
        torch.autograd.graph.increment_version(params)

    lr = group["lr"]
    if not isinstance(lr, Tensor):
        lr = torch.tensor(lr, dtype=torch.float64, device="cpu")
    steps = [state["step"] for state in states]
    taken = torch.ones((), dtype=torch.float32, device=device) if skip is None else 1 - skip
    torch._foreach_add_(steps, taken.reshape(()), alpha=1)
    torch.ops.precise.adamw_(
        *tensors,
        steps,
        lr if lr.is_cpu else lr.to(device),
        ids,
        offsets,
        *map(float, group["betas"]),
        group["eps"],
        group["weight_decay"],
        group["maximize"],
        (group["seed"] + 2**63) % 2**64 - 2**63,  # torch.initial_seed() is unsigned
        scale,
        skip,
    )


def _placed_like(grad: Any, param: Any) -> Tensor:
    """Under tensor parallelism, a replicated parameter's gradient may be a sum yet to be taken."""
    same = grad.placements == param.placements
    return grad if same else grad.redistribute(placements=param.placements)


def _update_wide(group: Group, batch: _Batch, scale: Tensor | None, skip: Tensor | None) -> None:
    params, grads, states, _ = batch
    options = {key: group[key] for key in ("foreach", "fused", "capturable")}
    if scale is not None or skip is not None:
        # Only torch's fused step can unscale, and skip without asking the device.
        options |= {"foreach": False, "fused": True}
        for param, state in zip(params, states, strict=True):
            state["step"] = state["step"].to(param.device)
    exp_avgs, exp_avg_sqs, max_exp_avg_sqs = _columns(group, states)
    adamw(
        params,
        [
            grad if grad.dtype == p.dtype else grad.to(p.dtype)
            for p, grad in zip(params, grads, strict=True)
        ],
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs,
        [state["step"] for state in states],
        grad_scale=scale,
        found_inf=skip,
        has_complex=any(map(torch.is_complex, params)),
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **options,
        **{key: group[key] for key in ("amsgrad", "lr", "weight_decay", "eps", "maximize")},
    )
