"""Running an optimizer's step on other tensors than its own.

Note [Workers]
A worker is a shallow copy of an optimizer that starts with no groups, no hooks and no parameter's
state. Its step leaves the optimizer as it was. So several workers can each take a part of one step,
and a count that the optimizer keeps in a group, an attribute or its state still advances only once.
"""

import copy
import inspect
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core.nested import leaves_in
from .._core.switches import Switches
from ._base import Group

_PER_PARAM = {"params", "param_names"}  # the lists in a group


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def hooks_of(optimizer: Optimizer) -> dict[str, Any]:
    names = (name for name in vars(optimizer) if name.startswith("_optimizer_"))
    return {name: vars(optimizer)[name] for name in names if name.endswith("_hooks")}


def new_worker(optimizer: Optimizer) -> Optimizer:
    worker = object.__new__(type(optimizer))
    vars(worker).update(_with_own_numbers(vars(optimizer)))
    vars(worker).update({name: OrderedDict() for name in hooks_of(optimizer)})
    worker.state = defaultdict(dict, copy.deepcopy(_shared_state(optimizer)))
    worker.param_groups = []
    return worker


def add_group(worker: Optimizer, group: Group, positions: list[int], params: list[Tensor]) -> None:
    """Adds a copy of `group`, in which `params` stand in for those at `positions`."""
    lists = {key: [group[key][i] for i in positions] for key in group.keys() & _PER_PARAM}
    worker.param_groups.append(_with_own_numbers(group) | lists | {"params": params})


def step(worker: Optimizer) -> None:
    # torch wraps a class's step to call the global hooks too, which must run only once.
    inspect.unwrap(type(worker).step, stop=lambda function: not hasattr(function, "hooked"))(worker)


def take_over(optimizer: Optimizer, worker: Optimizer, groups: list[Group]) -> None:
    """Keeps what a worker's step changed outside the state of single parameters."""
    apart = {"state", "param_groups", *hooks_of(worker)}
    vars(optimizer).update({k: v for k, v in vars(worker).items() if k not in apart})
    optimizer.state.update(_shared_state(worker))
    for group, changed in zip(groups, worker.param_groups, strict=True):
        for key in (key for key in changed if key not in _PER_PARAM):
            if _is_number(group.get(key)):
                group[key].copy_(changed[key])  # A scheduler may hold this very tensor.
            else:
                group[key] = changed[key]


def couples_parameters(optimizer: Optimizer) -> bool:
    """Whether a small trial shows that one parameter's step depends on another's gradient."""
    if is_torchs(optimizer):
        return False
    try:
        for group in (group for group in optimizer.param_groups if group["params"]):
            alone, together = (_trial(optimizer, group, count) for count in (1, 2))
            torch.testing.assert_close(alone, together, rtol=0, atol=0, equal_nan=True)
    except Exception:  # An optimizer that cannot be tried may couple them too.
        return True
    return False


def _trial(optimizer: Optimizer, group: Group, count: int) -> list[Any]:
    """What three steps on `count` made-up parameters leave of the first one, and of the group."""
    like, generator = group["params"][0], torch.Generator().manual_seed(0)
    shape = [min(size, 8) for size in like.shape]

    def normal() -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(like.device, torch.float32)

    params = [normal().requires_grad_() for _ in range(2)]
    worker = new_worker(optimizer)
    # A warm-up's rate of zero would hide the step.
    add_group(worker, group | {"lr": group.get("lr") or 1e-3}, [0] * count, params[:count])
    with Switches([like.device]) as switches:
        for _ in range(3):
            switches.rewind()  # The first parameter then draws the same noise in both trials.
            for param in params:
                param.grad = normal() * 100  # so that clipping shows
            step(worker)
    options = [value for key, value in worker.param_groups[0].items() if key not in _PER_PARAM]
    leaves = leaves_in([params[0], worker.state[params[0]], options])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor | float)]


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _with_own_numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value.clone() if _is_number(value) else value for key, value in values.items()}


def _shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
