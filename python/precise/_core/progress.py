"""A progress bar for a terminal or a notebook, which writes nothing to a log."""

import sys
from collections.abc import Iterable
from typing import Any

_DELAY = 2.0  # Seconds. A quicker run shows nothing.


def progress(
    description: str,
    iterable: Iterable[Any] | None = None,
    *,
    total: int | None = None,
    unit: str = "steps",
) -> Any:
    """A `tqdm` bar, to iterate over or to `update`. Use it in a `with`, so that it goes away."""
    from tqdm import tqdm

    in_notebook = "ipykernel" in sys.modules  # Its stream is no terminal, but can redraw a line.
    return tqdm(
        iterable,
        desc=description,
        total=total,
        unit=f" {unit}",
        delay=_DELAY,
        leave=False,
        disable=False if in_notebook else None,
    )
