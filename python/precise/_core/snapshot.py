"""Noting the state of models and other objects, and putting it back."""

import functools
import sys
from collections import deque
from collections.abc import Callable
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.parameter import is_lazy

from .tensors import is_plain

# How many plain objects in a row are followed from a module: enough for a cache of caches of
# layers, and short of all that a reference to a trainer or a logger leads to.
_REACH = 3
_UNSET = object()


class Snapshot:
    """The state of `roots` and of all that they hold: attributes, hooks, containers and tensors.

    Making one changes nothing. Of a tensor it notes the storage, layout, dtype and gradient. The
    values are copied by `save_small` and `before_write`, so that a large model is not held twice.
    """

    def __init__(self, *roots: Any) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self._values: list[Callable[[], object]] = []
        self._structure: list[Callable[[], object]] = []
        self._unsaved: dict[object, Tensor] = {}
        seen: dict[int, Any] = {}
        queue = deque((root, _REACH) for root in roots)
        while queue:
            value, reach = queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                if isinstance(value, nn.Module):
                    self.modules.append(value)
                    reach = _REACH
                elif _is_plain_object(value):
                    reach -= 1
                if reach >= 0:
                    queue.extend((item, reach) for item in self._note(value) if _has_state(item))
        counted = tuple(t for t in self.tensors if not is_lazy(t) and not t.is_inference())
        # Or a backward that the user has yet to run would refuse tensors that are as they were.
        self._versions = torch.autograd._unsafe_preserve_version_counter(counted)

    @property
    def is_complete(self) -> bool:
        """Whether every tensor's values have been copied."""
        return not self._unsaved

    def save_small(self, budget: int) -> None:
        """Copy the smallest tensors, up to `budget` bytes, and those written to in secret.

        The latter are vectors that take no gradient: batch norm does not declare its update.
        """
        for tensor in sorted(self._unsaved.values(), key=_size):
            budget -= _size(tensor)
            if budget >= 0 or (tensor.dim() <= 1 and not isinstance(tensor, nn.Parameter)):
                self.before_write(tensor)

    def before_write(self, tensor: Tensor) -> None:
        """Copy the values that `tensor` is a view of, if they are the snapshot's."""
        key = _memory(tensor)
        if (held := self._unsaved.get(key)) is not None:
            if isinstance(key, UntypedStorage):
                self._values.append(functools.partial(_restore_bytes, key, key.clone()))
            else:
                saved = held.detach().clone()
                self._values.append(functools.partial(_restore_values, held, saved))
            del self._unsaved[key]

    def restore(self) -> None:
        """Put everything back. It can be called again, also after an interrupt."""
        for step in (*self._structure, *self._values):
            step()
        self._versions.__exit__()

    def _note(self, value: Any) -> list[Any]:
        """Note the state of `value` itself, and return what it holds."""
        held: list[Any] = []
        if isinstance(value, Tensor):
            return self._note_tensor(value)
        if isinstance(value, torch.Generator):
            self._structure.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, dict):
            self._structure.append(functools.partial(_refill, value, dict(value.items())))
            held += value.values()
        elif isinstance(value, (list, set, deque)):
            self._structure.append(functools.partial(_refill, value, list(value)))
            held += value
        elif isinstance(value, tuple):
            held += value
        if isinstance(value, nn.Module) or _is_plain_object(value):
            self._structure.append(functools.partial(_restore_class, value, type(value)))
            held.append(getattr(value, "__dict__", None))
            for slot in _slots(type(value)):
                item = _read_slot(value, slot)
                self._structure.append(functools.partial(_restore_slot, value, slot, item))
                held.append(item)
        if isinstance(value, torch.jit.ScriptModule):  # Its tables are views of C++ objects.
            held += [*value.children(), *value.parameters(False), *value.buffers(False)]
        return held

    def _note_tensor(self, tensor: Tensor) -> list[Any]:
        self.tensors.append(tensor)
        if is_lazy(tensor):
            self._structure.append(functools.partial(_unmake, tensor, type(tensor), tensor.data))
            return []
        data = tensor.data
        if not tensor.is_meta:
            self._unsaved.setdefault(_memory(tensor), tensor)
        if not tensor.is_leaf:
            return []
        hooks = tensor._backward_hooks
        if (grad := tensor.grad) is not None:  # A cast of the model converts it in place.
            self._structure.append(functools.partial(_rebind_data, grad, grad.data))
        state = data, tensor.requires_grad, grad, hooks
        self._structure.append(functools.partial(_rebind, tensor, *state))
        return [hooks]


def _has_state(value: Any) -> bool:
    kinds = (Tensor, nn.Module, torch.Generator, dict, list, set, deque, tuple)
    return isinstance(value, kinds) or _is_plain_object(value)


def _is_plain_object(value: Any) -> bool:
    """Whether `value` keeps its state in attributes. Locks, queues, files and the like do not."""
    kind = type(value)
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return kind is SimpleNamespace or kind.__module__ == "argparse"
    has_attributes = kind.__dictoffset__ != 0 or bool(_slots(kind))
    return has_attributes and not isinstance(value, (type, ModuleType, Tensor))


def _slots(kind: type) -> list[Any]:
    declared = [vars(base) for base in kind.__mro__ if vars(base).get("__slots__")]
    return [m for members in declared for m in members.values() if type(m) is MemberDescriptorType]


def _read_slot(value: Any, slot: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:
        return _UNSET


def _restore_slot(value: Any, slot: Any, item: Any) -> None:
    if item is not _UNSET:
        slot.__set__(value, item)
    elif _read_slot(value, slot) is not _UNSET:
        slot.__delete__(value)


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage() if is_plain(tensor) else id(tensor)


def _size(tensor: Tensor) -> int:
    """The bytes that a copy takes. A write to a sparse tensor or a wrapper cannot be foreseen."""
    return tensor.untyped_storage().nbytes() if is_plain(tensor) else 0


def _restore_class(value: Any, kind: type) -> None:
    if type(value) is not kind:  # As by a lazy module's first call, or by a parametrization.
        value.__class__ = kind


def _refill(container: Any, contents: Any) -> None:
    def identities(items: Any) -> list[int]:
        return [*map(id, items), *map(id, items.values() if isinstance(items, dict) else ())]

    if identities(container) != identities(contents):  # It may be immutable.
        container.clear()
        if isinstance(container, dict):
            for key, item in contents.items():
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(contents)


def _unmake(tensor: Tensor, kind: type, data: Tensor) -> None:
    tensor.data = data
    _restore_class(tensor, kind)


def _rebind_data(tensor: Tensor, data: Tensor) -> None:
    if tensor.dtype != data.dtype or (is_plain(tensor) and not tensor.is_set_to(data)):
        tensor.data = data


def _rebind(
    tensor: Tensor, data: Tensor, requires_grad: bool, grad: Tensor | None, hooks: Any
) -> None:
    if not tensor.is_leaf:
        tensor.detach_()  # An in-place update has tied a buffer to the run's graph.
    _rebind_data(tensor, data)
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad
    if hooks is None and tensor._backward_hooks:
        tensor._backward_hooks.clear()


def _restore_bytes(storage: UntypedStorage, saved: UntypedStorage) -> None:
    now, then = (
        torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in (storage, saved)
    )
    if not torch.equal(now, then):  # It may be mapped read-only.
        now.resize_(then.shape).copy_(then)


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(saved)
