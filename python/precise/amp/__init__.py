"""Autocast for your own autograd Functions, and for the devices that a module is on."""

from ._function import autocast_function
from ._region import autocast

__all__ = ["autocast", "autocast_function"]
