"""Fast, trustworthy mixed precision for custom PyTorch code."""

from .amp import autocast, autocast_function
from .audit import audit
from .pinning import check_pins, pin, pinned, unpin

__all__ = ["audit", "autocast", "autocast_function", "check_pins", "pin", "pinned", "unpin"]
