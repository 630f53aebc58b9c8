"""Modules built on the ops."""

from ._srelu import SReLU

__all__ = ["SReLU"]
