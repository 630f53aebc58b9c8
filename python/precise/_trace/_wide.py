"""How one op is run again in wide arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.nested import map_tensors
from ._dispatch import Call
from ._measures import BLOCK
from ._tensors import is_inexact, is_plain, roundoff

# Another library's kernel may have side effects, or read float64 memory as something else.
TRUSTED_NAMESPACES = {"aten", "prims", "precise"}

# Their results are exact, and are often filled in by code that the dispatcher does not see.
_ALLOCATIONS = ("empty", "new_empty", "zeros", "new_zeros", "ones", "new_ones")

# Opaque memory that a forward kernel has laid out for its own dtype, and its backward reads.
_SCRATCH = {"reserve", "reserveSpace", "workspace"}

# These only move or pick values. On exact operands a replay would give the same again.
_MOVES = {
    *("_to_copy", "cat", "clone", "copy_", "embedding", "flip", "gather", "index", "index_copy_"),
    *("index_select", "max_pool2d_with_indices", "neg", "relu", "relu_", "repeat", "roll"),
    *("stack", "tril", "triu", "where", "zero_"),
}


def wide_dtype(dtype: torch.dtype, wide: torch.dtype = torch.float64) -> torch.dtype:
    """`dtype`, made at least as precise as `wide`."""
    if dtype.itemsize == 1:  # The float8 dtypes take no part in promotion.
        return wide
    return torch.promote_types(dtype, wide)


def is_allocation(call: Call) -> bool:
    return call.name.startswith(_ALLOCATIONS)


def is_exact(call: Call, result: Tensor) -> bool:
    """Whether the call adds no rounding of its own."""
    if call.name not in _MOVES:
        return False
    if call.name in ("_to_copy", "copy_") and not is_inexact(call.operands[-1]):
        return False  # Large integers are rounded.
    return all(
        t.dtype == result.dtype or roundoff(t.dtype) > roundoff(result.dtype)
        for t in call.operands
        if is_inexact(t)
    )


def has_fused_dropout(call: Call) -> bool:
    """Whether an attention or RNN kernel draws a mask, and keeps it to itself."""
    rate = call.arguments.get("dropout_p", call.arguments.get("dropout", 0))
    return bool(rate > 0 and call.arguments.get("train", True))


def is_random(call: Call) -> bool:
    """Whether the call draws random numbers that a replay cannot share."""
    if "dropout_p" in call.arguments or "dropout" in call.arguments:
        return has_fused_dropout(call)
    return call.is_random and call.name != "native_dropout"


def is_noise(call: Call) -> bool:
    """Whether the results are random numbers, such as a mask, which are as good as an input."""
    return is_random(call) and not has_fused_dropout(call) and call.namespace == "aten"


def dropout_scale(arguments: dict[str, Any]) -> float:
    return 1.0 if arguments["train"] is False or arguments["p"] == 1 else 1 / (1 - arguments["p"])


def can_replay(call: Call) -> bool:
    # Our in-place ops keep a state whose meaning depends on its dtype.
    if call.namespace == "precise" and call.written:
        return False
    if not _SCRATCH.isdisjoint(call.arguments):
        return False
    return call.namespace in TRUSTED_NAMESPACES and all(map(is_plain, call.operands))


def run_wide(
    call: Call,
    widen: Callable[[Tensor], Tensor] | None = None,
    dtype: torch.dtype = torch.float32,
    returned: Any = None,
) -> Any:
    """`call` again, in at least `dtype`.

    Args:
        call: The op and its real arguments.
        widen: Gives what stands for each floating operand. By default that is a wide copy.
        dtype: float32 or float64.
        returned: The real result, if there is one yet. A dropout mask is taken from it.
    """
    widen = widen or (lambda t: t.to(wide_dtype(t.dtype, dtype), copy=True))

    def convert(value: Any) -> Any:
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return wide_dtype(value, dtype)
        return map_tensors(lambda t: widen(t) if is_inexact(t) else t, value)

    if call.name in _STAND_INS:
        return _STAND_INS[call.name]({k: convert(v) for k, v in call.arguments.items()}, returned)
    kwargs = {name: convert(value) for name, value in call.kwargs.items()}
    if (
        call.name in ("arange", "linspace", "logspace", "full", "scalar_tensor")
        and returned is not None
    ):
        kwargs["dtype"] = wide_dtype(returned.dtype, dtype)  # The default dtype is not passed.
    # Integers would be promoted to the default dtype.
    operands_are_integers = call.operands and not any(map(is_inexact, call.operands))
    if operands_are_integers and "dtype" not in call.arguments:
        return call.op(*map_tensors(lambda t: t.to(dtype), call.args), **kwargs)
    args = [*map(convert, call.args)]
    if "half_to_float" in call.arguments:  # CUDA's softmax from float16 to float32.
        args[2] = False
    return call.op(*args, **kwargs)


def _attention(a: dict[str, Any], returned: Any, lower_right: bool = False) -> Tensor:
    query, key, mask = a["query"], a["key"], a.get("attn_mask", a.get("attn_bias"))
    extra_keys = key.size(-2) - query.size(-2) if lower_right else 0
    is_causal = a["is_causal"]
    if is_causal and (extra_keys or mask is not None):
        hidden = query.new_full((query.size(-2), key.size(-2)), -torch.inf).triu(extra_keys + 1)
        mask, is_causal = hidden if mask is None else mask + hidden, False
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        a["value"],
        attn_mask=mask,
        is_causal=is_causal,
        scale=a["scale"],
        enable_gqa=query.shape[-3] != key.shape[-3],
    )


def _dropout(a: dict[str, Any], returned: Any) -> Tensor:
    return a["input"] * returned[1] * dropout_scale(a)


def _lstm_layer(a: dict[str, Any], returned: Any) -> tuple[Tensor, ...]:
    def ordered(steps: Tensor) -> Tensor:
        return steps.flip(0) if a["reverse"] else steps

    weights = [a[f"weight{i}"] for i in range(4 if a["has_biases"] else 2)]
    state = (a["hx_"][None], a["cx_"][None])
    y, h, c = torch.lstm(
        ordered(a["input"]), state, weights, a["has_biases"], 1, 0, False, False, False
    )
    return ordered(y), h[0], c[0]


# For fused kernels that lack float64 or draw a mask. Each gives the op's leading results.
_STAND_INS: dict[str, Callable[[dict[str, Any], Any], Any]] = {
    "_scaled_dot_product_cudnn_attention": _attention,
    "_scaled_dot_product_efficient_attention": _attention,
    # This one alone lines the last query up with the last key.
    "_scaled_dot_product_flash_attention": functools.partial(_attention, lower_right=True),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "mkldnn_rnn_layer": _lstm_layer,
    "native_dropout": _dropout,
}


class Product:
    """A large `mm` or `addmm`, put off so that it can be computed a few columns at a time.

    A language model's logits in float64 would otherwise outweigh all the rest of the audit.
    """

    def __init__(self, call: Call, value: Callable[[Tensor], Tensor]) -> None:
        *bias, self._left, self._right = map(value, call.operands)
        self.shape = (self._left.shape[0], self._right.shape[1])
        self._bias = [b.expand(self.shape) for b in bias]
        self._op, self._kwargs = call.op, call.kwargs

    @classmethod
    def suits(cls, call: Call, result: Tensor) -> bool:
        return (
            call.name in ("mm", "addmm")
            and len(call.args) == len(call.operands)
            and not call.written
            and result.is_floating_point()
            and result.is_contiguous()
            and max(result.numel(), call.operands[-1].numel()) > BLOCK
        )

    def blocks(self) -> list[slice]:
        step = max(BLOCK // max(self._left.shape), 64)
        return [slice(start, start + step) for start in range(0, self.shape[1], step)]

    def columns(self, block: slice) -> Tensor:
        operands = [*(b[:, block] for b in self._bias), self._left, self._right[:, block]]
        return self._op(*(t.double() for t in operands), **self._kwargs)

    def compute(self) -> Tensor:
        result = self._left.new_empty(self.shape, dtype=torch.float64)
        for block in self.blocks():
            result[:, block] = self.columns(block)
        return result
