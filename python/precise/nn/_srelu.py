import numbers
import operator
from collections.abc import Sequence

import torch
from torch import Tensor


def _shape(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    try:
        shape = tuple(operator.index(size) for size in sizes)
    except TypeError:
        raise TypeError(
            f"SReLU: normalized_shape must be an int or a sequence of ints, "
            f"got {normalized_shape!r}"
        ) from None
    if any(size < 0 for size in shape):
        raise ValueError(f"SReLU: normalized_shape must have no negative size, got {shape}")
    return shape


def _sides(name: str, value: float | Sequence[float], left_sign: int) -> tuple[float, float]:
    if isinstance(value, numbers.Real):
        return left_sign * float(value), float(value)
    if isinstance(value, Sequence) and [isinstance(v, numbers.Real) for v in value] == [True, True]:
        return float(value[0]), float(value[1])
    raise TypeError(f"SReLU: {name} must be a number or a (left, right) pair, got {value!r}")


class SReLU(torch.nn.Module):
    """:func:`precise.srelu` with learned thresholds and slopes.

    Args:
        normalized_shape: The shape of each parameter, which broadcasts to the input from the right:
            ``features`` after a linear layer, ``(channels, 1, 1)`` after a 2-d convolution.
        threshold: The initial thresholds, as ``(left, right)``. One number ``t`` means ``(-t, t)``.
        alpha: The initial slopes, as ``(left, right)`` or one number for both.
    """

    __module__ = "precise.nn"  # what pickles name

    def __init__(
        self,
        normalized_shape: int | Sequence[int] = (1,),
        threshold: float | Sequence[float] = 0.8,
        alpha: float | Sequence[float] = 0.1,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"SReLU: dtype must be a floating-point dtype, got {dtype}")
        self.normalized_shape = _shape(normalized_shape)
        self._initial = (*_sides("threshold", threshold, -1), *_sides("alpha", alpha, 1))

        def parameter() -> torch.nn.Parameter:
            return torch.nn.Parameter(
                torch.empty(self.normalized_shape, device=device, dtype=dtype)
            )

        self.threshold_l = parameter()
        self.threshold_r = parameter()
        self.alpha_l = parameter()
        self.alpha_r = parameter()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        parameters = self.threshold_l, self.threshold_r, self.alpha_l, self.alpha_r
        for parameter, value in zip(parameters, self._initial, strict=True):
            torch.nn.init.constant_(parameter, value)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.precise.srelu(
            x, self.threshold_l, self.threshold_r, self.alpha_l, self.alpha_r
        )

    def extra_repr(self) -> str:
        return str(self.normalized_shape)
