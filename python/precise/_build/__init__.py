"""Builds the extension. `setup.py` uses this package too, so it imports nothing from `precise`."""
