"""Running a model op by op, beside a wide replay. The audit and the planner share this."""

from ._choices import choice_of
from ._dispatch import Call, FunctionInterceptor, Interceptor, unobserved
from ._draws import Draws
from ._measures import field, output_tensors, peak, relative_error
from ._modules import source_line, watch_modules
from ._reference import in_float32
from ._replay import Measurement, Replay, Rounding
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
    "Draws",
    "FunctionInterceptor",
    "Health",
    "Held",
    "Interceptor",
    "Inventory",
    "Measurement",
    "Replay",
    "Rounding",
    "choice_of",
    "dtype_name",
    "field",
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
