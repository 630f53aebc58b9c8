"""What the optimizers share: remainders, and saving and loading state with its dtypes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._ops import _shards
from ._remainders import REMAINDER, as_bytes, from_bytes, join

Group = dict[str, Any]
State = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Each group holds the version: torch.distributed.checkpoint would drop a key at the top level.
VERSION_KEY, VERSION = "precise_version", 1

# Saved groups need not have these: they choose an implementation, or torch added them late.
_OPTIONAL = {"foreach", "fused", "capturable", "differentiable", "maximize", "param_names"}
_OPTIONAL |= {"decoupled_weight_decay", "state_dtype", "seed", VERSION_KEY}


def eager(function: _Function) -> _Function:
    """`torch.compiler.disable`, but without importing the compiler before the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def unwrap(optimizer: object) -> "Compensating | None":
    """Finds one of our optimizers, also inside a wrapper such as accelerate's."""
    while optimizer is not None and not isinstance(optimizer, Compensating):
        optimizer = getattr(optimizer, "optimizer", None)
    return optimizer


class Compensating(Optimizer):
    """An optimizer that keeps a remainder for each 16-bit parameter.

    Note [Early remainders]
    A remainder lives in its parameter's state, but one that is loaded before there is any state
    waits in `_early` until the first step. torch.distributed.checkpoint takes an optimizer with
    any state to have all of it, and would load nothing but the remainders.
    """

    # GradScaler then leaves `grad_scale` and `found_inf` on the optimizer for the length of a step.
    # Its other path refuses float16 gradients.
    _step_supports_amp_scaling = True

    _early: dict[Tensor, State]

    def _update(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        """Raises if the group's options cannot be served."""
        if group.get("differentiable"):
            raise ValueError(
                f"{self._name}: differentiable=True is not supported, because the step works on "
                "the weights' bits"
            )

    def _convert(self, param: Tensor, group: Group, saved: State) -> State:
        """Checks a parameter's saved state, and returns it as the step needs it."""
        raise NotImplementedError

    @property
    def _name(self) -> str:
        return f"precise.optim.{type(self).__name__}"

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what ``closure`` does, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        return loss

    def wide(self, param: Tensor) -> Tensor:
        """A copy of the weight that is being trained: in float32 if ``param`` has 16 bits."""
        remainder = self._remainder(param)
        if remainder is not None:
            return join(param, remainder)
        dtype = torch.float32 if param.dtype in REMAINDER else param.dtype
        return param.detach().to(dtype, copy=True)

    def _remainder(self, param: Tensor) -> Tensor | None:
        state = self.state.get(param) or self._early.get(param, {})
        # ZeroRedundancyOptimizer copies what was saved straight into the state.
        return from_bytes(state.get(REMAINDER.get(param.dtype, "")))

    def _set_remainder(self, param: Tensor, remainder: Tensor) -> None:
        state = self.state.get(param) or self._early.setdefault(param, {})
        state[REMAINDER[param.dtype]] = remainder

    def _start(self, param: Tensor) -> State:
        """The parameter's state, with a remainder if it needs one."""
        if param.dtype in REMAINDER:
            if (remainder := self._remainder(param)) is None:
                remainder = torch.zeros_like(param, dtype=torch.int16)
            self.state[param][REMAINDER[param.dtype]] = remainder
            self._early.pop(param, None)
        return self.state[param]

    def _check_not_cast(self, param: Tensor) -> None:
        state = self.state.get(param) or self._early.get(param, {})
        for dtype, key in REMAINDER.items():
            if key in state and dtype != param.dtype:
                raise RuntimeError(
                    f"{self._name}: {self._label(param)} was {dtype} when its state was made, but "
                    f"is now {param.dtype}. Cast the model first, and then make the optimizer."
                )

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _label(self, param: Tensor) -> str:
        return next(
            repr(group["param_names"][i])
            if "param_names" in group
            else f"parameter {i} of group {number}"
            for number, group in enumerate(self.param_groups)
            for i, candidate in enumerate(group["params"])
            if candidate is param
        )

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_early": self._early}

    def state_dict(self) -> dict[str, Any]:
        """The state, in torch's format, with a remainder for each 16-bit parameter."""

        def add_remainders(_: Optimizer, saved: dict[str, Any]) -> None:
            keys = (key for group in saved["param_groups"] for key in group["params"])
            for key, param in zip(keys, self._params(), strict=True):
                if (remainder := self._remainder(param)) is not None:
                    entry = {REMAINDER[param.dtype]: as_bytes(remainder)}
                    saved["state"][key] = saved["state"].get(key, {}) | entry

        with self.register_state_dict_post_hook(add_remainders, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of this optimizer's state, or of the state of the plain optimizer.

        Raises:
            ValueError: The state does not fit the parameters. Nothing has then changed.
        """
        state: dict[Tensor, State] = {}

        # torch would cast all state to the parameter's dtype, integers included, so it is given
        # the groups alone. Doing this in hooks keeps the user's own hooks on either side.
        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._read_groups(saved)
            state.update(self._read_state(saved, groups))
            return {"state": {}, "param_groups": groups}

        def put_state(_: Optimizer) -> None:
            early = [p for p in self._params() if [*state.get(p, ())] == [REMAINDER.get(p.dtype)]]
            self._early = {param: state.pop(param) for param in early}
            self.__setstate__({"state": defaultdict(dict, state)})

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _misfit(self, problem: str) -> ValueError:
        return ValueError(f"{self._name} cannot load this state: {problem}")

    def _read_groups(self, saved: dict[str, Any]) -> list[Group]:
        if missing := sorted({"state", "param_groups"} - saved.keys()):
            raise self._misfit(f"it lacks {missing}, so it is not an optimizer's state_dict")
        sizes, saved_sizes = (
            [len(group["params"]) for group in groups]
            for groups in (self.param_groups, saved["param_groups"])
        )
        if sizes != saved_sizes:
            raise self._misfit(
                f"its groups have {saved_sizes} parameters, but the optimizer's have {sizes}"
            )
        groups = []
        for own, group in zip(self.param_groups, saved["param_groups"], strict=True):
            if (version := group.get(VERSION_KEY, VERSION)) != VERSION:
                raise self._misfit(
                    f"it has version {version!r}, and this release reads version {VERSION}"
                )
            if missing := sorted(self.defaults.keys() - group.keys() - _OPTIONAL):
                raise self._misfit(f"its groups lack {missing}, so another optimizer saved it")
            groups.append(
                group | {k: v for k, v in own.items() if k in _OPTIONAL and k not in group}
            )
            self._check_group(groups[-1])
        return groups

    def _read_state(self, saved: dict[str, Any], groups: list[Group]) -> dict[Tensor, State]:
        known = {key for group in groups for key in group["params"]}
        state = copy.deepcopy({k: v for k, v in saved["state"].items() if k not in known})
        if strays := [key for key in state if isinstance(key, int)]:
            raise self._misfit(f"it has state for parameters {strays}, which are in no group")
        for own, group, as_saved in zip(
            self.param_groups, groups, saved["param_groups"], strict=True
        ):
            for param, key in zip(own["params"], group["params"], strict=True):
                values = saved["state"].get(key, {})
                if not isinstance(values, Mapping):
                    raise self._misfit(f"the state of {self._label(param)} is not a dict")
                if values or VERSION_KEY not in as_saved:
                    values = self._read_values(param, group, dict(values))
                if values:
                    state[param] = values
        return state

    def _read_values(self, param: Tensor, group: Group, saved: State) -> State:
        for dtype, key in REMAINDER.items():
            if key in saved and dtype != param.dtype:
                raise self._misfit(
                    f"it is for a {dtype} parameter, but {self._label(param)} is {param.dtype}"
                )
        key = REMAINDER.get(param.dtype, "")
        if key in saved:
            value = from_bytes(saved[key])
            remainder: Tensor | None = self._copy_like(param, key, value, torch.int16)
        else:
            remainder = self._remainder(param)  # `load_wide_state_dict` may have come first.
        state = self._convert(param, group, saved) if saved.keys() - {key} else {}
        if state and key and remainder is None:
            remainder = torch.zeros_like(param, dtype=torch.int16)
        return state if remainder is None else state | {key: remainder}

    def _copy_like(self, param: Tensor, key: str, value: object, dtype: torch.dtype) -> Tensor:
        """A saved tensor that has one element for each of the parameter's, laid out as they are."""
        if describe(value) != describe(param):
            problem = f"must be {describe(param)}, but is {describe(value)}"
            raise self._misfit(f"{key} of {self._label(param)} {problem}")
        assert isinstance(value, Tensor)
        if value.dtype != dtype and not (value.is_floating_point() and dtype.is_floating_point):
            raise self._misfit(
                f"{key} of {self._label(param)} must be {dtype}, but is {value.dtype}"
            )
        if value is self.state.get(param, {}).get(key) and value.dtype == dtype:
            return value.to(param.device)  # torch.distributed.checkpoint has loaded it in place.
        return torch.empty_like(param, dtype=dtype).copy_(value.detach())


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    if _shards.is_dtensor(value):
        return f"a DTensor of shape {tuple(value.shape)} placed as {value.placements}"  # type: ignore[attr-defined]
    return f"a tensor of shape {tuple(value.shape)}"
