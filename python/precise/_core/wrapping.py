"""Code around one module's `forward`. See Note [Overrides live in the instance].

The module's hooks stay outside it, and it follows the module into copies and pickles.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn import Module

from . import instance
from .instance import Owner

# Called as `wrapper(module, forward, args, kwargs)`. It is pickled and copied with the module, so
# it must not refer to it. Replace it rather than editing it: a shallow copy shares it.
Wrapper = Callable[[Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_Wrappers = tuple[tuple[str, Wrapper], ...]  # With their keys, outermost first.

_FEATURE = "wrappers"
_REPLACED = "_precise_replaced_forward"  # A `forward` that the instance had already.


def get_wrapper(module: Module, key: str) -> Any:
    """The wrapper that was set under `key`, or None."""
    return dict(instance.attached(module, _FEATURE) or ()).get(key)


def set_wrapper(module: Module, key: str, wrapper: Wrapper | None, *, inner: bool = False) -> None:
    """Add or replace a wrapper, or remove it with None. It goes outside the others, or `inner`."""
    before: _Wrappers | None = instance.attached(module, _FEATURE)
    wrappers = tuple(pair for pair in before or () if pair[0] != key)
    if wrapper is not None:
        wrappers = (*wrappers, (key, wrapper)) if inner else ((key, wrapper), *wrappers)
    state = vars(module)
    if before is None and wrappers:
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("cannot change the forward of a TorchScript module")
        if "forward" in state:
            state[_REPLACED] = state["forward"]
        instance.attach(module, _FEATURE, wrappers)
    elif before is not None:
        # Another library may have wrapped our entry since, and will go on calling it.
        if wrappers or not instance.is_entry(state.get("forward")):
            instance.attach(module, _FEATURE, wrappers)
        else:
            instance.attach(module, _FEATURE, None)
            if _REPLACED in state:
                state["forward"] = state.pop(_REPLACED)


def _forward(owner: Owner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module = owner.get()
    state = module.__dict__
    if _REPLACED in state:
        forward = state[_REPLACED]
    else:
        forward = functools.partial(type(module).forward, module)
    wrappers: _Wrappers = state.get(instance.ATTACHED, {}).get(_FEATURE, ())
    if not wrappers:
        return forward(*args, **kwargs)
    for _, wrapper in wrappers[:0:-1]:
        forward = functools.partial(_call, wrapper, module, forward)
    return wrappers[0][1](module, forward, args, kwargs)


def _call(
    wrapper: Wrapper, module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return wrapper(module, forward, args, kwargs)


def _refuse_script(owner: Owner) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script would compile {type(owner.get()).__name__}.forward without what "
        "precise.widen or a plan has added to it. Use torch.export, torch.compile or "
        "torch.jit.trace."
    )


instance.define(_FEATURE, {"forward": _forward, "__prepare_scriptable__": _refuse_script})
