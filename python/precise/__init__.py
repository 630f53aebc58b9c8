"""Fast, trustworthy mixed precision for custom PyTorch code."""

from . import _native, nn, optim, reference, testing  # noqa: F401 (importing _native registers the ops)
from ._high_precision import high_precision
from ._ops import decompositions
from .amp import autocast, autocast_function
from .audit import audit
from .functional import cast, linear, rms_norm, rotary, srelu, stochastic_round
from .pinning import check_pins, pin, pinned, unpin, widen
from .planning import Plan, plan

__version__ = "0.2.0"

__all__ = [
    "Plan",
    "audit",
    "autocast",
    "autocast_function",
    "cast",
    "check_pins",
    "decompositions",
    "high_precision",
    "linear",
    "nn",
    "optim",
    "pin",
    "pinned",
    "plan",
    "reference",
    "rms_norm",
    "rotary",
    "srelu",
    "stochastic_round",
    "testing",
    "unpin",
    "widen",
]
