"""Tensors that get their initial values when they come off the meta device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.tensors import is_plain


class FillsItself(nn.Module):
    """A module that never runs on the uninitialised memory that `to_empty` or a loader gives it.

    torch's layers can count on a checkpoint or a library to fill them. Ours are added to models
    whose checkpoints lack them, by libraries that do not know them.
    """

    _is_unfilled = False  # Whether it was built for the meta device, and has had no values since.

    def _fill(self, name: str) -> None:
        """Give one of the module's own tensors its initial values."""
        raise NotImplementedError

    def _own_tensors(self) -> dict[str, Tensor]:
        return dict([*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)])

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        on_meta = [name for name, tensor in self._own_tensors().items() if tensor.is_meta]
        super()._apply(fn, *args, **kwargs)
        for name in on_meta:
            if is_plain(getattr(self, name)):
                self._fill(name)
                vars(self).pop("_is_unfilled", None)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if not any(tensor.is_meta for tensor in self._own_tensors().values()):
            vars(self).pop("_is_unfilled", None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Transformers assigns empty tensors for the keys that a checkpoint lacks. It sets this flag
        # on each tensor that it has loaded, and at the end on each module.
        if name == "_is_hf_initialized" and self._is_unfilled:
            for key, tensor in self._own_tensors().items():
                if is_plain(tensor) and not getattr(tensor, name, False):
                    self._fill(key)
            if not any(tensor.is_meta for tensor in self._own_tensors().values()):
                del self._is_unfilled

    def _note_device(self) -> None:
        """Call at the end of `__init__`."""
        on_meta = any(tensor.is_meta for tensor in self._own_tensors().values())
        if on_meta or torch.get_default_device().type == "meta":
            self._is_unfilled = True
