"""Calling a model on a batch, without letting it change the batch."""

import inspect
from collections.abc import Iterable, Mapping
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from .nested import leaves_in, map_tensors, tensors_in
from .tensors import is_plain
from .trial import Trial

_ALIGNMENT = 64  # A copy keeps its offset modulo this many bytes, on which kernels may depend.


def check_batches(caller: str, batches: Any) -> None:
    """Refuse one batch, or anything else, where an iterable of them is wanted."""
    if isinstance(batches, (Tensor, Mapping, str)) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(f"{caller}: batches must be an iterable of batches; for one, pass [batch]")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of torch.compile, DataParallel and DDP."""
    while True:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            model = model.module
        elif (inner := dict(model.named_children()).get("_orig_mod")) is not None:
            model = inner
        else:
            return model


def arguments(model: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch as `(args, kwargs)`.

    A mapping is keywords, a tuple or list is positional arguments, and all else is one argument.
    Positional items beyond those that `forward` takes, such as a loader's labels, are left out.
    """
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if type(batch) not in (tuple, list):
        return (batch,), {}
    return tuple(batch[: _positions(unwrap(model))]), {}


def call(model: nn.Module, batch: Any) -> Any:
    """Call `model` on a copy of `batch`. Objects that cannot be copied, as caches, are put back."""
    args, kwargs = arguments(model, batch)
    if len(args) == 1 and not kwargs and _is_simple(args[0]):
        return model(args[0].clone())  # The general way takes as long as a small model.
    args, kwargs = copy_inputs((args, kwargs))
    objects = [
        leaf
        for leaf in leaves_in((args, kwargs))
        if hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor)
    ]
    if not objects:
        return model(*args, **kwargs)
    with Trial(*objects, grad=torch.is_grad_enabled()):
        return model(*args, **kwargs)


def copy_inputs(value: Any) -> Any:
    """A copy that a model may write to, and whose gradients reach nothing of the caller's.

    Tensors keep their strides, alignment and `requires_grad`. Those that were one tensor, or
    overlapped in memory, still do.
    """
    tensors = {id(tensor): tensor for tensor in tensors_in(value)}
    copies: dict[int, Tensor] = {}
    by_storage: dict[object, list[Tensor]] = {}
    for tensor in tensors.values():
        is_ordinary = type(tensor) in (Tensor, nn.Parameter) and is_plain(tensor)
        if is_ordinary and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
        else:
            copies[id(tensor)] = tensor.detach().clone()
    for sharing in by_storage.values():
        for group in _overlapping(sharing):
            copies.update(zip(map(id, group), _copy_together(group), strict=True))
    for key, tensor in tensors.items():
        if tensor.requires_grad and tensor.is_leaf:
            copies[key].requires_grad_()
        elif tensor.requires_grad:
            copies[key] = _Computed.apply(copies[key].detach().requires_grad_(), [copies[key]])
    return map_tensors(lambda tensor: copies[id(tensor)], value, copy_all=True)


def _is_simple(value: Any) -> bool:
    """Whether `value` is a tensor of which `clone` keeps all that `copy_inputs` does."""
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_nested)
        and value.is_contiguous()
        and value.storage_offset() * value.element_size() % _ALIGNMENT == 0
    )


def _positions(model: nn.Module) -> int | None:
    """How many positional arguments `model` takes, if there is a limit."""
    if schema := getattr(model.forward, "schema", None):  # TorchScript.
        return len(schema.arguments) - 1
    kinds = [parameter.kind for parameter in inspect.signature(model.forward).parameters.values()]
    if Parameter.VAR_POSITIONAL in kinds:
        return None
    return sum(kind < Parameter.VAR_POSITIONAL for kind in kinds)


def _span(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that `tensor` uses, and the one after the last."""
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


def _overlapping(sharing: list[Tensor]) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    reached = 0
    for tensor in sorted(sharing, key=_span):
        start, end = _span(tensor)
        if start >= reached:
            groups.append([])
        groups[-1].append(tensor)
        reached = max(reached, end)
    return groups


def _copy_together(group: list[Tensor]) -> list[Tensor]:
    start = _span(group[0])[0] // _ALIGNMENT * _ALIGNMENT
    end = max(_span(tensor)[1] for tensor in group)
    memory = torch.empty(0, dtype=torch.uint8, device=group[0].device)
    storage = memory.set_(group[0].untyped_storage())[start:end].clone().untyped_storage()
    return [
        torch.empty(0, dtype=t.dtype, device=t.device).set_(
            storage, (_span(t)[0] - start) // t.element_size(), t.shape, t.stride()
        )
        for t in group
    ]


class _Computed(torch.autograd.Function):
    """Makes a tensor look computed from `leaf`, so that it may be written to, with no new copy."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
