import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedParameter

from ._srelu import SReLU


def channel_shape(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    """The shape of a parameter with one value for each index of an input's dimension `dim`."""
    channels, *rest = shape[dim:]
    return (channels, *[1] * len(rest))


class LazySReLU(LazyModuleMixin, SReLU):  # type: ignore[misc]
    """An :class:`SReLU` with one set of parameters per channel, counted at its first call.

    It then becomes a plain ``SReLU``. Loading a ``state_dict`` beforehand also sets the shape.

    Args:
        threshold: As for :class:`SReLU`.
        alpha: As for :class:`SReLU`.
        dim: The input's channel dimension: 1 as for ``PReLU``, or -1 in a transformer.
    """

    __module__ = "precise.nn"  # what pickles name
    cls_to_become = SReLU

    def __init__(
        self,
        *,
        threshold: float | Sequence[float] = 0.8,
        alpha: float | Sequence[float] = 0.1,
        dim: int = 1,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(0, threshold, alpha, device=device, dtype=dtype)
        try:
            self.dim = operator.index(dim)
        except TypeError:
            raise TypeError(f"LazySReLU: dim must be an int, got {dim!r}") from None
        for name, _ in list(self.named_parameters()):
            lazy = UninitializedParameter(device=device, dtype=dtype)  # type: ignore[call-arg]
            setattr(self, name, lazy)

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params():  # type: ignore[misc]
            super().reset_parameters()

    def initialize_parameters(self, x: Tensor) -> None:  # type: ignore[override]
        for parameter, value in zip(self.parameters(), self._initial, strict=True):
            if isinstance(parameter, UninitializedParameter):  # The others have been loaded.
                if not -x.dim() <= self.dim < x.dim():
                    raise ValueError(
                        f"LazySReLU: an input of shape {tuple(x.shape)} has no dimension "
                        f"{self.dim}. Pass its channel dimension as dim, such as dim=-1."
                    )
                parameter.materialize(channel_shape(x.shape, self.dim))
                torch.nn.init.constant_(parameter, value)
        self.normalized_shape = tuple(self.threshold_l.shape)
        del self.dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"
