import math
import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ._srelu import SReLU
from ._trial import call, only_argument, trial

_M = TypeVar("_M", bound=nn.Module)

# A module keeps this many inputs in all, unless that puts each threshold's share out of bounds.
_BUDGET = 2**22
_MIN_SHARE, _MAX_SHARE = 2**8, 2**16


class _Sample:
    """A uniform sample, of bounded size, of the inputs that each right threshold has met.

    Every row of inputs draws a random key, and the rows with the largest keys so far are kept.
    """

    def __init__(self, threshold: Tensor) -> None:
        self._shape = threshold.shape
        self._share = min(max(_BUDGET // max(threshold.numel(), 1), _MIN_SHARE), _MAX_SHARE)
        self._generator = torch.Generator().manual_seed(0)
        self._keys = torch.empty(0, dtype=torch.float64, device="cpu")
        self._rows = threshold.new_empty(0, threshold.numel(), dtype=torch.float32)

    def add(self, x: Tensor) -> None:
        varying = [dim for dim in range(-len(self._shape), 0) if self._shape[dim] > 1]
        rows = x.movedim(varying, list(range(-len(varying), 0))).reshape(-1, self._shape.numel())
        keys = torch.rand(len(rows), generator=self._generator, dtype=torch.float64, device="cpu")
        keys, best = keys.topk(min(len(keys), self._share), sorted=False)
        keys, rows = torch.cat([self._keys, keys]), torch.cat([self._rows, rows[best]])
        self._keys, best = keys.topk(min(len(keys), self._share), sorted=False)
        self._rows = rows[best]

    def quantile(self, q: float) -> Tensor:
        """NaN where there was no finite input."""
        finite = self._rows.nan_to_num(math.nan, math.nan, math.nan)
        return finite.nanquantile(q, dim=0).view(self._shape)


def calibrate(model: _M, batches: Iterable[Any], quantile: float = 0.9) -> _M:
    """Set each SReLU's right thresholds to a quantile of the inputs that they meet.

    This is the adaptive initialisation of Jin et al. It leaves the model's function as it is
    while the right slopes are 1, as they are after :func:`replace_activations`. The quantile is
    taken over a random sample of bounded size, without infinities and NaNs. A right threshold is
    never put below its left one. If the model raises, nothing is changed.

    Args:
        model: Runs once on each batch, in the mode that it is in. Its buffers are restored.
        batches: Each is a tensor, a dict of keyword arguments, or a tuple or list of positional
            arguments, of which those that ``forward`` has no place for (labels) are left out.
        quantile: The fraction of inputs that is to lie below the threshold.

    Returns:
        ``model``.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"calibrate: model must be a Module, got {type(model).__name__}")
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("calibrate: batches must be an iterable of batches; for one, pass [batch]")
    if not (isinstance(quantile, numbers.Real) and 0 <= float(quantile) <= 1):
        raise ValueError(f"calibrate: quantile must be a number from 0 to 1, got {quantile!r}")
    names = {m: name or "model" for name, m in model.named_modules() if isinstance(m, SReLU)}
    if not names:
        raise ValueError("calibrate: the model has no SReLU module; see replace_activations")
    for module, name in names.items():
        if not isinstance(module.threshold_r, nn.Parameter):
            raise TypeError(f"calibrate: cannot set {name}.threshold_r, which is not a Parameter")

    samples: dict[SReLU, _Sample] = {}

    def record(module: SReLU, args: Any, kwargs: Any, output: Any) -> None:
        if (x := only_argument(args, kwargs)).numel() > 0:
            if module not in samples:
                samples[module] = _Sample(module.threshold_r)
            samples[module].add(x)

    with trial(model) as undo:
        for module in names:
            undo.enter_context(module.register_forward_hook(record, with_kwargs=True))
        for batch in batches:
            call(model, batch)
    if not samples:
        raise ValueError("calibrate: no input reached an SReLU; is batches empty or used up?")
    if missed := [name for module, name in names.items() if module not in samples]:
        warnings.warn(f"calibrate: no input reached {', '.join(missed)}", stacklevel=2)

    with torch.no_grad():
        for module, sample in samples.items():
            # The right piece wins where the two overlap, which would change the function.
            value = sample.quantile(float(quantile)).maximum(module.threshold_l)
            module.threshold_r.copy_(value.where(~value.isnan(), module.threshold_r))
    return model
