"""Float32 weights for any optimizer, made one bucket at a time."""

import copy
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from .._ops import _codes, _shards
from ._base import VERSION, VERSION_KEY, Compensating, Group, State, eager
from ._remainders import REMAINDER

_BUCKET = 2**22  # elements that are wide at once, unless one parameter alone has more

_Bucket = dict[int, list[int]]  # for some of the groups, the positions of some of their parameters
_PER_PARAM = {"params", "param_names"}  # the lists in a group


class _Shared(NamedTuple):
    """What a step leaves outside the state of single parameters."""

    attributes: dict[str, Any]
    groups: dict[int, Group]
    state: dict[Any, Any]


def compensate(optimizer: Optimizer) -> Optimizer:
    """Gives an optimizer's 16-bit parameters float32 weights and float32 state.

    Each step joins a few parameters at a time with their remainders, lets ``optimizer`` update
    these float32 weights, and splits them again. The optimizer must therefore treat parameters one
    by one, as SGD, Adafactor and Muon do. Use the result in its place from then on: the two share
    their groups, state and hooks.

    Raises:
        TypeError: The optimizer needs all parameters at once, as LBFGS does, or wraps another.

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


def _is_hooks(name: str) -> bool:
    return name.startswith("_optimizer_") and name.endswith("_hooks")


def _forward(name: str) -> Any:
    return property(lambda self: getattr(self._inner, name))


class Compensated(Compensating):
    """What :func:`compensate` returns.

    Note [Buckets]
    The inner optimizer never sees a 16-bit parameter. Each bucket is stepped by a shallow copy of
    it, whose groups and state hold float32 stand-ins. Every copy starts from the optimizer as it
    was before the step, so a count that it keeps in a group or an attribute advances only once.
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
        hooks = {name: value for name, value in vars(self._inner).items() if _is_hooks(name)}
        super().__setstate__(state | hooks)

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
                    state.update(tree_map_only(Tensor, _widened, state))
                if isinstance(self._inner, torch.optim.Adagrad) and state["step"] == 0:
                    state["sum"].fill_(self.defaults["initial_accumulator_value"])  # unrounded
                self._start(param)

    @eager
    def _update(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        buckets = list(self._buckets())
        vars(self._inner)["_opt_called"] = True  # or a scheduler that was given it would warn
        if found_inf:
            return
        outcome = _Shared({}, {}, {})
        for bucket in buckets:
            self._step_bucket(bucket, grad_scale, outcome)
        self._keep(outcome)

    def _step_bucket(self, bucket: _Bucket, grad_scale: Tensor | None, outcome: _Shared) -> None:
        worker, weights = self._worker(bucket, grad_scale)
        # torch wraps a class's step to call the hooks, which have been called for this one.
        inspect.unwrap(type(worker).step, stop=lambda step: not hasattr(step, "hooked"))(worker)
        for number, group in zip(bucket, worker.param_groups, strict=True):
            options = {key: group[key] for key in group if key not in _PER_PARAM}
            self._check_agree(outcome.groups.setdefault(number, options), options)
        self._store(worker, weights)
        outcome.state.update(_shared(worker.state))
        for name, value in vars(worker).items():
            if name not in ("state", "param_groups") and not _is_hooks(name):
                outcome.attributes[name] = value

    def _buckets(self) -> Iterator[_Bucket]:
        bucket: _Bucket = {}
        size = 0
        for number, group in enumerate(self.param_groups):
            for position, param in enumerate(group["params"]):
                if param.grad is None:
                    continue
                self._check_not_cast(param)
                extra = param.numel() if param.dtype in REMAINDER else 0
                if size and size + extra > _BUCKET:
                    yield bucket
                    bucket, size = {}, 0
                bucket.setdefault(number, []).append(position)
                size += extra
        if bucket:
            yield bucket

    def _worker(
        self, bucket: _Bucket, grad_scale: Tensor | None
    ) -> tuple[Optimizer, dict[Tensor, Tensor]]:
        """The optimizer of one bucket, and its stand-in for each parameter. See Note [Buckets]."""
        worker = object.__new__(type(self._inner))
        for name, value in vars(self._inner).items():
            vars(worker)[name] = OrderedDict() if _is_hooks(name) else value
        worker.state = defaultdict(dict, copy.deepcopy(_shared(self.state)))
        worker.param_groups = []
        weights = {}
        for number, positions in bucket.items():
            group = self.param_groups[number]
            options = {k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()}
            for key in group.keys() & _PER_PARAM:
                options[key] = [group[key][position] for position in positions]
            for param in options["params"]:
                weights[param] = weight = self._stand_in(param, grad_scale)
                state = self.state.get(param, {})
                worker.state[weight] = {k: state[k] for k in state if k not in REMAINDER.values()}
            worker.param_groups.append(options | {"params": [*map(weights.get, options["params"])]})
        return worker, weights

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

    def _check_agree(self, first: Group, group: Group) -> None:
        for key, value in first.items():
            if isinstance(value, int | float) and group.get(key) != value:
                raise RuntimeError(
                    f"{self._name}: the optimizer works out {key!r} from all of its parameters, so "
                    "it cannot be run on a few at a time. This step has updated only some of them."
                )

    def _store(self, worker: Optimizer, weights: dict[Tensor, Tensor]) -> None:
        for param, weight in weights.items():
            self._start(param).update(worker.state[weight])
            if weight is not param:
                targets = param, self.state[param][REMAINDER[param.dtype]]
                parts = _codes.split(_shards.local(weight), param.dtype)
                for target, part in zip(targets, parts, strict=True):
                    target.copy_(_shards.as_shard_of(part, param))

    def _keep(self, outcome: _Shared) -> None:
        vars(self._inner).update(outcome.attributes)
        self.state.update(outcome.state)
        for number, options in outcome.groups.items():
            group = self.param_groups[number]
            for key, value in options.items():
                if isinstance(group.get(key), Tensor):
                    group[key].copy_(value)  # A scheduler may hold this very tensor.
                else:
                    group[key] = value

    def _convert(self, param: Tensor, group: Group, saved: State) -> State:
        is_ours = REMAINDER.get(param.dtype) in saved
        dtype = torch.promote_types(param.dtype, torch.float32)

        def placed(tensor: Tensor) -> Tensor:
            if not is_ours and tensor.is_floating_point():
                tensor = tensor.to(dtype) if tensor.shape == param.shape else _widened(tensor)
            return tensor.to(param.device)

        state = {}
        for key in saved.keys() - REMAINDER.values():
            value = saved[key]
            if isinstance(value, Tensor):
                self._check_shape(param, key, value)
            state[key] = copy.deepcopy(value)
            if key != "step" or group.get("fused") or group.get("capturable"):
                state[key] = tree_map_only(Tensor, placed, state[key])
        return state

    def _check_shape(self, param: Tensor, key: str, value: Tensor) -> None:
        """torch's own optimizers keep numbers, and tensors that broadcast to the parameter."""
        if not type(self._inner).__module__.startswith("torch.optim.") or value.dim() == 0:
            return
        sizes = zip(value.shape, param.shape, strict=False)
        if value.dim() != param.dim() or any(size not in (1, full) for size, full in sizes):
            raise self._misfit(
                f"{key} of {self._label(param)} has shape {tuple(value.shape)}, but the "
                f"parameter has shape {tuple(param.shape)}"
            )


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in REMAINDER else tensor


def _shared(state: dict[Any, Any]) -> dict[Any, Any]:
    """The entries of an optimizer's state that belong to no parameter."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}
