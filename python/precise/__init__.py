"""Fast, trustworthy mixed precision for custom PyTorch code."""

from .pinning import check_pins, pin, pinned, unpin

__all__ = ["check_pins", "pin", "pinned", "unpin"]
