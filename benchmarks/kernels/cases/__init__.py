"""What is timed. Each module here is one op: its inputs, and its rivals in their best form.

A module has three lists of cases: `FULL`, `GPU` (each fast path, at a size where memory binds) and
`SMOKE` (tiny, for tests).
"""

import importlib
import pkgutil

from ..case import Case

SUITES = "full", "targets", "gpu-check", "smoke"
MODULES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
}


def suite(name: str) -> list[Case]:
    if name == "targets":
        return [case for case in suite("full") if case.targets or case.is_headline]
    attribute = {"full": "FULL", "gpu-check": "GPU", "smoke": "SMOKE"}[name]
    return [case for module in MODULES.values() for case in getattr(module, attribute)]
