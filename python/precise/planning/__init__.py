"""Deciding what a 16-bit model keeps in float32, applying that, and checking it.

A plan is a list of steps (`_steps`). Applying it (`_apply`) casts the model and gives each module
a rule (`_rules`) for its own ops (`_ops`) and products (`_products`).

To make one, `_planner` runs copies of the model (`_runs`). A 16-bit run shows which ops are narrow
(`_observe`), and a float32 run shows what rounding each of them costs (`_survey`). `_options` turns
that into a covering problem, `_search` solves it, and `_verify` checks the answer by running it.
"""

from ._plan import Plan
from ._planner import plan

__all__ = ["Plan", "plan"]
