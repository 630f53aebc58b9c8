"""Regions that are undone whenever they are left, even by Ctrl-C.

Note [Surviving an interrupt]
A KeyboardInterrupt can come between any two lines, also in `__enter__` and `__exit__`, so no `with`
block can promise to finish its own cleanup. A `Region` therefore notes all that it will put back
before it changes anything, is on a list for as long as it is open, and can be closed any number of
times. An entry point wrapped in `tool` closes whatever an exception has left on that list.
"""

import threading
from typing import Any, TypeVar

_R = TypeVar("_R", bound="Region")


class _Open(threading.local):
    def __init__(self) -> None:
        self.regions: list[Region] = []


_open = _Open()


class Region:
    """A context manager for one use. See Note [Surviving an interrupt]."""

    def _begin(self) -> None:
        """Make the changes. What `_end` needs was noted by `__init__`."""

    def _end(self) -> None:
        """Undo them. It may follow any part of `_begin`, or any part of itself."""
        raise NotImplementedError

    def __enter__(self: _R) -> _R:
        _open.regions.append(self)
        try:
            self._begin()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def close(self) -> None:
        """End the region, after those that were opened inside it and are open still."""
        regions = _open.regions
        while self in regions:
            try:
                regions[-1]._end()
            except Exception:  # Unlike an interrupt, it would only happen again.
                regions.pop()
                self.close()
                raise
            regions.pop()
