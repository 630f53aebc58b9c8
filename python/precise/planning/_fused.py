"""Taking torch's fused transformer ops apart, so that a guard sees the products in them.

In inference, torch's layers take a fused path unless a torch function mode is on. Under
torch.compile they cannot tell that one is.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..pinning._widen import _leave_fast_path

FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_PADDING = (
    1  # The type of a mask of shape (batch, keys). Others have (batch, heads, queries, keys).
)


def _check_padding(mask: Tensor, keys: int, batch: int) -> None:
    """Stands in for torch's own check, which torch.compile cannot trace."""
    if mask.shape != (batch, keys):
        raise AssertionError(f"key_padding_mask must have shape {(batch, keys)}, got {mask.shape}")


# It hands itself to a mode whole. This copy does not.
_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {key: value for key, value in vars(F).items() if key != "__name__"}
    | {"has_torch_function": lambda _: False, "_check_key_padding_mask": _check_padding},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def _self_attention(x: Tensor, _key: Tensor, _value: Tensor, *rest: Any) -> tuple[Tensor, Any]:
    *leading, out_weight, out_bias, mask, need_weights, average, mask_type = rest
    x = x.transpose(0, 1)
    output, weights = _attention(
        *(x, x, x, *leading, None, None, False, 0.0, out_weight, out_bias),
        training=False,
        key_padding_mask=mask if mask_type == _PADDING else None,
        need_weights=need_weights,
        attn_mask=None if mask is None or mask_type == _PADDING else mask.flatten(0, 1),
        average_attn_weights=average,
    )
    return output.transpose(0, 1), weights


UNFUSED: dict[str, Callable[..., Any]] = {
    "multi_head_attention_forward": _attention,
    "_native_multi_head_attention": _self_attention,
}


def call_children(model: nn.Module) -> None:
    """Make the encoder layers in `model` call their children, whose rules would be skipped."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            _leave_fast_path(module.norm1, True)
