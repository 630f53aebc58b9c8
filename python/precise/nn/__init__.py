"""Modules built on the ops."""

from ._calibrate import calibrate
from ._lazy_srelu import LazySReLU
from ._linear import Linear
from ._replace import replace_activations
from ._rms_norm import RMSNorm
from ._rotary import Rotary
from ._srelu import SReLU

__all__ = ["LazySReLU", "Linear", "RMSNorm", "Rotary", "SReLU", "calibrate", "replace_activations"]
