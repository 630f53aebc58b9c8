"""An audit that explains a mixed-precision model, module by module."""

from ._audit import audit

__all__ = ["audit"]
