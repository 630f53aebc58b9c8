"""Tensors inside containers.

pytree takes an unregistered subclass of dict or list for a leaf, and rebuilds containers that hold
no tensor. Arguments must come through with their types and, where nothing changes, their identity.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(type(value)):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in `value`, through any depth of lists, tuples, mappings and dataclasses."""
    if isinstance(value, Tensor):
        return [value]
    return [tensor for _, item in _items(value) for tensor in tensors_in(item)]


def map_tensors(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `fn` applied to its tensors. Only the containers that change are copied."""
    if isinstance(value, Tensor):
        return fn(value)
    after = {key: map_tensors(fn, item) for key, item in _items(value)}
    if all(new is old for new, old in zip(tensors_in(after), tensors_in(value), strict=True)):
        return value
    kind: Any = type(value)
    if isinstance(value, (list, tuple)):
        items = list(after.values())
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, Mapping) and (kind is dict or not isinstance(value, MutableMapping)):
        return kind(after)
    result = copy.copy(value)  # Keeps a defaultdict's factory and a subclass's attributes.
    for key, item in after.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result
