"""Float32 weights for any optimizer, made one bucket at a time."""

import copy
import functools
import inspect
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core.nested import map_tensors
from . import _worker
from ._base import VERSION, VERSION_KEY, Compensating, Group, State, eager
from ._remainders import REMAINDER, split_into

_BUCKET = 2**22  # elements that are wide at once, unless one parameter alone has more

_Bucket = dict[int, list[int]]  # for some of the groups, the positions of some of their parameters


def compensate(optimizer: Optimizer) -> Optimizer:
    """Gives an optimizer's 16-bit parameters float32 weights and float32 state.

    Each step joins a few parameters at a time with their remainders, lets ``optimizer`` update
    these float32 weights, and splits them again. That suits an optimizer that treats parameters one
    by one, as SGD, Adafactor and Muon do. One that turns out not to gets all of them at once, with
    a warning. Use the result in the optimizer's place: the two share groups, state and hooks.

    Raises:
        TypeError: The optimizer's step needs a closure, as LBFGS's does, or it wraps another.

    Example:
        >>> optimizer = precise.optim.compensate(torch.optim.SGD(model.parameters(), lr=1e-3))
    """
    if isinstance(optimizer, Compensating):
        return optimizer
    if problem := _why_not(optimizer):
        raise TypeError(f"compensate cannot serve {type(optimizer).__name__}: {problem}")
    return Compensated(optimizer)


def _why_not(optimizer: object) -> str | None:
    if not isinstance(optimizer, Optimizer):
        return "it takes an instance of torch.optim.Optimizer"
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return "it wraps another optimizer. Compensate that one, and then wrap the result."
    arguments = list(inspect.signature(type(optimizer).step).parameters.values())[1:]
    if any(a.default is a.empty and a.kind == a.POSITIONAL_OR_KEYWORD for a in arguments):
        return "its step needs a closure, to run the model on all of the new weights at once"
    return None


def _forward(name: str) -> Any:
    return property(lambda self: getattr(self._inner, name))


class Compensated(Compensating):
    """What :func:`compensate` returns.

    The inner optimizer never sees a 16-bit parameter. Each bucket is stepped by a worker, whose
    groups and state hold float32 stand-ins. See Note [Workers].
    """

    defaults, param_groups, state = map(_forward, ("defaults", "param_groups", "state"))

    def __init__(self, inner: Optimizer) -> None:
        self.__setstate__({"_inner": inner, "_early": {}})
        for group in self.param_groups:
            self._check_group(group)
        for options in (self.defaults, *self.param_groups):
            options[VERSION_KEY] = VERSION
        for group in self.param_groups:
            self._adopt(group)

    @property
    def _name(self) -> str:
        return f"compensate({type(self._inner).__name__})"

    def __repr__(self) -> str:
        return f"compensate({self._inner!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"_inner": self._inner, "_early": self._early}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_inner" not in state:  # from load_state_dict
            self._inner.__setstate__({"param_groups": self.param_groups} | state)
            return
        self._inner: Optimizer = state["_inner"]
        super().__setstate__(state | _worker.hooks_of(self._inner))

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        self._inner.add_param_group(param_group)
        self._adopt(self.param_groups[-1])

    def _adopt(self, group: Group) -> None:
        """Widens the state that the inner optimizer has already."""
        for param in group["params"]:
            if param.dtype in REMAINDER and (state := self.state.get(param)):
                if REMAINDER[param.dtype] not in state:
                    state.update(map_tensors(_widened, state))
                if isinstance(self._inner, torch.optim.Adagrad) and state["step"] == 0:
                    state["sum"].fill_(self.defaults["initial_accumulator_value"])  # unrounded
                self._start(param)

    @eager
    def _update(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        buckets = list(self._buckets(_BUCKET))
        if len(buckets) > 1 and self._is_coupled:
            buckets = list(self._buckets(math.inf))
        vars(self._inner)["_opt_called"] = True  # or a scheduler that was given it would warn
        if found_inf:
            return
        workers = [self._step_bucket(bucket, grad_scale) for bucket in buckets]
        for bucket, worker in zip(buckets, workers, strict=True):
            _worker.take_over(self._inner, worker, [self.param_groups[i] for i in bucket])

    @functools.cached_property
    def _is_coupled(self) -> bool:
        if is_coupled := _worker.couples_parameters(self._inner):
            warnings.warn(
                f"{self._name}: this optimizer does not seem to treat parameters one by one, so "
                "each step widens all of them at once, which takes 8 more bytes for each",
                stacklevel=1,
            )
        return is_coupled

    def _buckets(self, most: float) -> Iterator[_Bucket]:
        bucket: _Bucket = {}
        size = 0
        for number, group in enumerate(self.param_groups):
            for position, param in enumerate(group["params"]):
                if param.grad is None:
                    continue
                self._check_not_cast(param)
                extra = param.numel() if param.dtype in REMAINDER else 0
                if size and size + extra > most:
                    yield bucket
                    bucket, size = {}, 0
                bucket.setdefault(number, []).append(position)
                size += extra
        if bucket:
            yield bucket

    def _step_bucket(self, bucket: _Bucket, grad_scale: Tensor | None) -> Optimizer:
        """Returns the worker, which no longer holds the stand-ins."""
        worker, weights = _worker.new_worker(self._inner), {}
        for number, positions in bucket.items():
            group = self.param_groups[number]
            params = [group["params"][position] for position in positions]
            for param in params:
                weights[param] = weight = self._stand_in(param, grad_scale)
                state = self.state.get(param, {})
                worker.state[weight] = {k: state[k] for k in state if k not in REMAINDER.values()}
            _worker.add_group(worker, group, positions, [weights[param] for param in params])
        _worker.step(worker)
        for param, weight in weights.items():
            state = self._start(param)
            state.update(worker.state.pop(weight, {}))
            if weight is not param:
                split_into(param, state[REMAINDER[param.dtype]], weight)
        for group in worker.param_groups:
            group["params"] = []
        return worker

    def _stand_in(self, param: Tensor, grad_scale: Tensor | None) -> Tensor:
        assert param.grad is not None
        is_narrow = param.dtype in REMAINDER
        weight = self.wide(param).requires_grad_() if is_narrow else param
        if is_narrow:
            vars(weight).update(vars(param))  # Some optimizers read marks left on parameters.
            weight.grad = param.grad.to(torch.float32, copy=grad_scale is not None)
        if grad_scale is not None:
            assert weight.grad is not None
            weight.grad.div_(grad_scale.to(param.device).reshape(()))
        return weight

    def _convert(self, param: Tensor, group: Group, saved: State) -> State:
        is_ours = REMAINDER.get(param.dtype) in saved
        dtype = torch.promote_types(param.dtype, torch.float32)

        def placed(tensor: Tensor) -> Tensor:
            if not is_ours and tensor.is_floating_point():
                tensor = tensor.to(dtype) if tensor.shape == param.shape else _widened(tensor)
            return tensor.to(param.device)

        state = {}
        for key, value in saved.items():  # in order, since ranks gather their state key by key
            if key in REMAINDER.values():
                continue
            if isinstance(value, Tensor):
                self._check_shape(param, key, value)
            state[key] = copy.deepcopy(value)
            if key != "step" or group.get("fused") or group.get("capturable"):
                state[key] = map_tensors(placed, state[key])
        return state

    def _check_shape(self, param: Tensor, key: str, value: Tensor) -> None:
        """torch's own optimizers keep numbers, and tensors that broadcast to the parameter."""
        if not _worker.is_torchs(self._inner) or value.dim() == 0:
            return
        sizes = zip(value.shape, param.shape, strict=False)
        if value.dim() != param.dim() or any(size not in (1, full) for size, full in sizes):
            raise self._misfit(
                f"{key} of {self._label(param)} has shape {tuple(value.shape)}, but the "
                f"parameter has shape {tuple(param.shape)}"
            )


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in REMAINDER else tensor
