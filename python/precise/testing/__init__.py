"""Checks for kernels that bring their own backward."""

from ._gradcheck import gradcheck

__all__ = ["gradcheck"]
