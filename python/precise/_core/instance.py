"""Changing how one module behaves, with no change to its class, its tensors or torch.

Note [Overrides live in the instance]
torch looks up `forward`, `_apply`, `register_buffer` and the like on the instance, so an entry in a
module's `__dict__` intercepts them. Each entry hands over to `type(module)` as it is at call time,
since FSDP2 and parametrizations swap the class.

An entry is not a descriptor, so it has to remember its module, and a copy of `__dict__` would go on
serving the original. Hence copies, pickles and DataParallel replicas get entries of their own.

A *feature* is a name with the entries that it needs. It is attached to a module with some data.
"""

import contextlib
import copy
import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations

ATTACHED = "_precise_attached"  # The attribute that holds each feature's data. Never edited.

_Override = Callable[..., Any]  # Takes an `Owner`, then the method's arguments.
_features: dict[str, Mapping[str, _Override]] = {"rebuilds its children": {}}


class Owner:
    """A weak reference that follows its module into a deep copy or a pickle.

    A strong one would close a cycle, and `del model` would no longer free device memory.
    """

    def __init__(self, module: Module) -> None:
        self._ref = weakref.ref(module)

    def get(self) -> Module:
        module = self._ref()
        if module is None:
            raise RuntimeError(
                "this module took its __dict__ from a pinned or widened module that no longer "
                "exists; call precise.pin on it again, or precise.widen"
            )
        return module

    @property
    def forward(self) -> MethodType:
        """The entry for `forward`. A pickled method is looked up again by this name."""
        return MethodType(_forward_like(type(self.get()).forward), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Owner, (self.get(),)


def define(feature: str, overrides: Mapping[str, _Override]) -> None:
    """Say which methods `feature` overrides. Stored pickles hold its name."""
    _features[feature] = overrides


def attached(module: Module, feature: str) -> Any:
    """The data that `feature` was attached with, or None."""
    return vars(module).get(ATTACHED, {}).get(feature)


def attach(module: Module, feature: str, data: Any) -> None:
    """Attach `feature`, replace its data, or with None take it off and leave no trace."""
    before = vars(module).get(ATTACHED, {})
    after = {name: d for name, d in {**before, feature: data}.items() if d is not None}
    old, new = _overrides(module, before), _overrides(module, after)
    for name in old.keys() - new.keys():
        vars(module).pop(name, None)
    state = vars(module)
    _bind(module, {n: new[n] for n in new if n not in old or is_entry(state.get(n))})
    if after:
        state[ATTACHED] = after
    else:
        state.pop(ATTACHED, None)


def check_can_attach(caller: str, module: Module, feature: str) -> None:
    """Refuse to overwrite what another library has put on the instance."""
    ours = _overrides(module, vars(module).get(ATTACHED, {}))
    wanted = _overrides(module, {feature: True})
    if taken := [name for name in wanted if name in vars(module) and name not in ours]:
        raise TypeError(
            f"{caller}: something has already replaced {', '.join(taken)} on this instance of "
            f"{type(module).__name__}; override it in the class instead"
        )


def is_entry(value: object) -> bool:
    if isinstance(value, functools.partial):
        return bool(value.args) and isinstance(value.args[0], Owner)
    return isinstance(value, MethodType) and isinstance(value.__self__, Owner)


def follow_rebuilding(root: Module) -> None:
    """Call after attaching features under `root`, or taking them off.

    A module of fx or TorchScript makes its children anew when it is copied, so it has to hand their
    features on itself.
    """
    for module in reversed(list(root.modules())):
        if _rebuilds(module):
            attach(module, "rebuilds its children", True if _of_children(module) else None)


def restore(
    create: Callable[..., Module], args: tuple[Any, ...], by_path: dict[str, dict[str, Any]]
) -> Module:
    # Stored pickles name this function: its path and signature must never change.
    return _with_all(create(*args), by_path)


def _rebuilds(module: Module) -> bool:
    return isinstance(module, (torch.fx.GraphModule, torch.jit.ScriptModule))


def _of_children(module: Module) -> dict[str, dict[str, Any]]:
    children = module.named_modules(remove_duplicate=False) if _rebuilds(module) else ()
    return {path: vars(m)[ATTACHED] for path, m in children if path and ATTACHED in vars(m)}


def _by_path(module: Module) -> dict[str, dict[str, Any]]:
    return {"": vars(module)[ATTACHED], **_of_children(module)}


def _with_all(root: Module, by_path: dict[str, dict[str, Any]]) -> Module:
    for path, data in by_path.items():
        with contextlib.suppress(AttributeError):  # fx drops the children that it does not use.
            _with_features(operator.attrgetter(path)(root) if path else root, data)
    return root


def _with_features(module: Module, data: dict[str, Any]) -> Module:
    """Give a copy its own entries, in place of the original's or of none."""
    overrides, state = _overrides(module, data), vars(module)
    _bind(module, {n: overrides[n] for n in overrides if n not in state or is_entry(state[n])})
    state[ATTACHED] = data
    return module


def _overrides(module: Module, data: Mapping[str, Any]) -> dict[str, _Override]:
    if not data:
        return {}
    overrides: dict[str, _Override] = {
        "__reduce_ex__": _reduce_ex,
        "_replicate_for_data_parallel": _replicate_for_data_parallel,
    }
    if hasattr(type_before_parametrizations(module), "__deepcopy__"):
        overrides["__deepcopy__"] = _deepcopy
    for feature in data:
        overrides.update(_features[feature])
    return overrides


def _bind(module: Module, overrides: Mapping[str, _Override]) -> None:
    owner = Owner(module)
    for name, override in overrides.items():
        entry = owner.forward if name == "forward" else functools.partial(override, owner)
        vars(module)[name] = entry


@functools.lru_cache(maxsize=1024)
def _forward_like(original: Callable[..., Any]) -> Callable[..., Any]:
    """The override of `forward` as a method with `original`'s signature, which libraries read.

    torch.compile guards on a method's code, but on the identity of any other callable, so that
    equal layers would not share what was compiled for them.
    """
    override = next(o["forward"] for o in _features.values() if "forward" in o)

    def forward(owner: Owner, /, *args: Any, **kwargs: Any) -> Any:
        return override(owner, args, kwargs)

    # It also caches by code object, and gives up after a few entries for one.
    forward.__code__ = forward.__code__.replace()
    return functools.update_wrapper(forward, original, assigned=("__doc__",), updated=())


def _replicate_for_data_parallel(owner: Owner) -> Module:
    module = owner.get()
    replica = type(module)._replicate_for_data_parallel(module)
    return _with_features(replica, vars(module)[ATTACHED])


def _deepcopy(owner: Owner, memo: dict[int, Any]) -> Module:
    """For classes that copy themselves: those of fx and TorchScript leave attributes behind."""
    module = owner.get()
    result = type(module).__deepcopy__(module, memo)  # type: ignore[attr-defined]
    return _with_all(result, copy.deepcopy(_by_path(module), memo))


def _reduce_ex(owner: Owner, protocol: int) -> tuple[Any, ...]:
    """Serves copy.copy, copy.deepcopy and pickle: the class's own recipe, then the features."""
    module = owner.get()

    def bare(item: object) -> object:
        if not (isinstance(item, dict) and ATTACHED in item):
            return item
        ours = {name for name in _overrides(module, item[ATTACHED]) if is_entry(item.get(name))}
        return {key: value for key, value in item.items() if key != ATTACHED and key not in ours}

    recipe: Any = type(module).__reduce_ex__(module, protocol)
    create, args, *rest = recipe
    # Most classes put __dict__ in the state; fx.GraphModule puts it in the arguments.
    return restore, (create, tuple(map(bare, args)), _by_path(module)), *map(bare, rest)
