"""Modules built on the ops."""

from ._linear import Linear
from ._rotary import Rotary
from ._srelu import SReLU

__all__ = ["Linear", "Rotary", "SReLU"]
