"""Find the parameters and buffers that selectors name."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from ._guard import get_pins, own_tensors

Selector = str | type[Module]


class Slot(NamedTuple):
    """A place where a module keeps a tensor. A tied tensor sits in several."""

    name: str  # qualified, as in a state_dict
    owner: Module
    attribute: str
    tensor: Tensor | None


def find_slots(caller: str, module: Module) -> list[Slot]:
    """Every parameter and buffer under each of its names, and every pin that has lost its own."""
    if not isinstance(module, Module):
        raise TypeError(f"{caller}: module must be a torch.nn.Module, got {type(module).__name__}")
    slots = []
    for path, owner in module.named_modules(remove_duplicate=False):
        tensors = own_tensors(owner)
        for attribute in get_pins(owner):
            # DataParallel, FSDP1 and pruning turn parameters into plain attributes.
            value = vars(owner).get(attribute)
            tensors.setdefault(attribute, value if isinstance(value, Tensor) else None)
        for attribute, tensor in tensors.items():
            slots.append(
                Slot(f"{path}.{attribute}" if path else attribute, owner, attribute, tensor)
            )
    return slots


def select(
    caller: str, module: Module, selectors: Sequence[Selector], slots: list[Slot], noun: str
) -> list[Slot]:
    """Those of ``slots`` that a selector matches (all, without selectors), and their ties."""
    if not selectors:
        return slots
    names: set[str] = set()
    for selector in selectors:
        matches = _match(caller, module, selector, slots)
        if not matches:
            shown = repr(selector) if isinstance(selector, str) else selector.__name__
            hint = _hint(module, selector, slots)
            raise ValueError(
                f"{caller}: {shown} matches no {noun} of {type(module).__name__}{hint}"
            )
        names.update(slot.name for slot in matches)
    # A cast changes a parameter in place, so one unpinned owner would spoil it for all.
    tied = {id(slot.tensor) for slot in slots if slot.name in names and slot.tensor is not None}
    return [slot for slot in slots if slot.name in names or id(slot.tensor) in tied]


def _match(caller: str, module: Module, selector: Selector, slots: list[Slot]) -> list[Slot]:
    if isinstance(selector, str):
        return [s for s in slots if s.name == selector or fnmatchcase(s.name, selector)]
    if isinstance(selector, type) and issubclass(selector, Module):
        instances = (m for m in module.modules() if isinstance(m, selector))
        owners = {id(owner) for instance in instances for owner in instance.modules()}
        return [slot for slot in slots if id(slot.owner) in owners]
    got = selector.__name__ if isinstance(selector, type) else f"a {type(selector).__name__}"
    raise TypeError(
        f"{caller}: each selector must be a glob pattern such as '*inv_freq' or a subclass of "
        f"torch.nn.Module, got {got}"
    )


def _hint(module: Module, selector: Selector, slots: list[Slot]) -> str:
    if isinstance(selector, str):
        for path, owner in module.named_modules():
            for attribute, value in vars(owner).items():
                name = f"{path}.{attribute}" if path else attribute
                if isinstance(value, Tensor) and fnmatchcase(name, selector):
                    return f"; {name} is a plain attribute, which no cast changes or moves"
        wanted, names = selector.strip("*."), [slot.name for slot in slots]
    else:
        wanted, names = selector.__name__, sorted({type(slot.owner).__name__ for slot in slots})

    def likeness(name: str) -> float:
        # Patterns are mostly written for the tail of a name, so compare with that too.
        tail = ".".join(name.split(".")[-1 - wanted.count(".") :])
        ratios = (difflib.SequenceMatcher(None, wanted, text).ratio() for text in (name, tail))
        return (wanted in name) + max(ratios)

    nearest = sorted(names, key=likeness, reverse=True)[:5]
    return f"; nearest: {', '.join(nearest)}" if nearest else "; it has none"
