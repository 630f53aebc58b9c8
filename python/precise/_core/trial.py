"""Running a user's model without changing it, and changing it all at once or not at all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .observer import Observer, written
from .snapshot import Snapshot
from .switches import Switches
from .undo import Region

# Up to this many bytes, copying a model's tensors costs less than watching its ops for writes.
_COPIED_AT_ONCE = 2**24


class Trial(Region):
    """A region after which `roots`, the generators and torch's switches are as they were.

    Inside, a model may be run, hooked, cast or put in another mode. Its gradients are set
    aside. Use it under a function decorated with `tool`.

    Args:
        *roots: The model, and any other values that the run may change.
        grad: The grad mode inside.
        eager: As for `Switches`. Without it, compiled code stays compiled if no op is watched.
        watch: Watch the ops for writes to tensors that were too large to copy at the start. A
            caller that sees every op anyway can turn it off and call `before_write` itself.
        copy_bytes: How much to copy at the start.
    """

    def __init__(
        self,
        *roots: Any,
        grad: bool = False,
        eager: bool = True,
        watch: bool = True,
        copy_bytes: int = _COPIED_AT_ONCE,
    ) -> None:
        self._snapshot = Snapshot(*roots)
        self._snapshot.save_small(copy_bytes)
        self._switches = Switches({t.device for t in self._snapshot.tensors}, eager=eager)
        self._grad, self._watch = grad, watch
        self.before_write = self._snapshot.before_write

    def reset(self) -> None:
        """Go back to the start, without the hooks added since, for another run like the first."""
        self._snapshot.restore()
        self._switches.rewind()
        self._prepare()

    def __enter__(self) -> "Trial":
        self._switches.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._switches.close()

    def _begin(self) -> None:
        self._prepare()
        torch.set_grad_enabled(self._grad)
        if self._watch and not self._snapshot.is_complete:
            Observer(self._observe).__enter__()  # The switches take it off again.

    def _end(self) -> None:
        self._snapshot.restore()

    def _observe(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for tensor in written(op, args, kwargs):
            self.before_write(tensor)

    def _prepare(self) -> None:
        for module in self._snapshot.modules:
            if isinstance(module, torch.nn.DataParallel):  # Replicas run unseen, in other threads.
                module.device_ids = module.device_ids[:1]
        for tensor in self._snapshot.tensors:
            if not is_lazy(tensor) and tensor.is_leaf and tensor.grad is not None:
                tensor.grad = None


class Transaction(Region):
    """A region whose changes to `roots` are undone if an exception or an interrupt leaves it.

    Attributes, children, hooks and casts need no more. Call `before_write` on a tensor before
    changing its values in place. Use it under a function decorated with `tool`.
    """

    def __init__(self, *roots: Any) -> None:
        self._snapshot = Snapshot(*roots)
        self._is_done = False
        self.before_write = self._snapshot.before_write

    def __exit__(self, *exception: Any) -> None:
        self._is_done = exception[0] is None
        self.close()

    def _end(self) -> None:
        if not self._is_done:
            self._snapshot.restore()


def all_or_nothing(root: Any, write: Callable[[], object]) -> None:
    """Call `write` in a `Transaction`, for a caller that is not a `tool` itself."""
    transaction = Transaction(root)
    try:
        with transaction:
            write()
    except BaseException:  # See Note [Surviving an interrupt].
        transaction.close()
        raise
