"""The ops without a binary: each runs its entry's decomposition, under the binary's rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ops import OPS, Op
from . import derivatives
from .checked import checked_formula

# The kinds of device that have autocast, and the names of their dispatch keys.
_AUTOCAST_KEYS = {
    kind.lower(): f"Autocast{kind}"
    for kind in ["CPU", "CUDA", "XPU", "MPS", "XLA", "HPU", "IPU", "PrivateUse1"]
}
_library = torch.library.Library("precise", "IMPL")


def register() -> None:
    for op in OPS.values():
        for key in ("CPU", "CUDA") if op.composite else ("CompositeExplicitAutograd",):
            _register(op, key, checked_formula)
        fake = op.check if op.mutated else partial(checked_formula, op)
        torch.library.register_fake(op.overload, fake, lib=_library)
        if op.mutated:
            _register(op, "Autograd", derivatives.refuse_if_tracked, with_keyset=True)
            _register(op, "ADInplaceOrView", _bump_versions, with_keyset=True)
        else:
            _register(op, "Autograd", derivatives.kernel, with_keyset=True)
        for kind, key in _AUTOCAST_KEYS.items():
            _register(op, key, partial(_autocast, kind))


def _register(op: Op, key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    @torch._disable_dynamo  # type: ignore[untyped-decorator]  # as `torch.library.custom_op` does
    def call(*args: Any, **kwargs: Any) -> Any:
        return kernel(op, *args, **kwargs)

    _library.impl(op.name, call, key, with_keyset=with_keyset)


def _bump_versions(op: Op, keys: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = op.named(args, kwargs)
    for name in op.mutated:
        if not torch.is_inference_mode_enabled() and any(map(Tensor.is_inference, arguments[name])):
            raise RuntimeError(
                f"precise::{op.name}: Inplace update to inference tensor outside InferenceMode is "
                f"not allowed, but {name} has one"
            )
        torch.autograd.graph.increment_version(arguments[name])
    return derivatives.below_autograd(op, keys, args, kwargs)


def _autocast(kind: str, op: Op, *args: Any, **kwargs: Any) -> Any:
    """Casts above autograd, and keeps autocast away from the ops of the formula."""

    def narrowed(x: Any) -> Any:
        eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
        if eligible and x.device.type == device_type:
            return x.to(torch.get_autocast_dtype(device_type))
        return x

    device_type = torch._C._get_privateuse1_backend_name() if kind == "privateuse1" else kind
    with torch._C._DisableAutocast():
        arguments = op.named(args, kwargs)
        for name in op.narrowed:
            arguments[name] = narrowed(arguments[name])
        return op.overload(**arguments)
