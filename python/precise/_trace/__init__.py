"""Running a model op by op, beside a wide replay. The audit and the planner share this."""

from ._dispatch import Call, FunctionInterceptor, Interceptor, unobserved
from ._measures import output_tensors, peak, relative_error
from ._modules import source_line, watch_modules
from ._reference import in_float32
from ._replay import Replay
from ._tensors import (
    Health,
    Held,
    Inventory,
    dtype_name,
    health,
    is_inexact,
    is_narrow,
    is_plain,
    numeric,
    own_tensors,
    roundoff,
)
from ._wide import run_wide

__all__ = [
    "Call",
    "FunctionInterceptor",
    "Health",
    "Held",
    "Interceptor",
    "Inventory",
    "Replay",
    "dtype_name",
    "health",
    "in_float32",
    "is_inexact",
    "is_narrow",
    "is_plain",
    "numeric",
    "output_tensors",
    "own_tensors",
    "peak",
    "relative_error",
    "roundoff",
    "run_wide",
    "source_line",
    "unobserved",
    "watch_modules",
]
