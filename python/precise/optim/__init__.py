"""Optimizers that train 16-bit parameters without losing updates.

Each keeps 16 more bits for every such parameter. The two together are one float32 weight, which is
what the optimizer updates; the model sees the nearest 16-bit value.
"""

from ._adamw import AdamW
from ._compensate import compensate
from ._wide import load_wide_state_dict, wide_state_dict

__all__ = ["AdamW", "compensate", "load_wide_state_dict", "wide_state_dict"]
