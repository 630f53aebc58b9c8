import numbers
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Proxy

from ._off_meta import FillsItself

PARAMETERS = ("threshold_l", "threshold_r", "alpha_l", "alpha_r")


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


class SReLU(FillsItself):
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
        self._note_device()

    def reset_parameters(self) -> None:
        for name in PARAMETERS:
            self._fill(name)

    def _fill(self, name: str) -> None:
        if name in PARAMETERS:  # A subclass may have more.
            with torch.no_grad():
                getattr(self, name).fill_(self._initial[PARAMETERS.index(name)])

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole `if`)
            if isinstance(x, Proxy) and _is_leaf(self, x):
                return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), (x,), {})
        return torch.ops.precise.srelu(
            x, self.threshold_l, self.threshold_r, self.alpha_l, self.alpha_r
        )

    def extra_repr(self) -> str:
        return str(self.normalized_shape)


def _is_leaf(module: SReLU, x: Proxy) -> bool:
    """Whether torch.fx can record `module` as one call, as it does the ReLU that it stands in for.

    Tools find nodes by module name. Anything around `forward` has been traced, and would run twice.
    """
    is_bare = type(module).forward is SReLU.forward and "forward" not in vars(module)
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return is_bare and not has_hooks and getattr(x.tracer, "root", module) is not module
