"""A sample of an SReLU's inputs, from which to take quantiles."""

import math

import torch
from torch import Tensor

# A module keeps this many inputs in all, unless that puts each threshold's share out of bounds.
_BUDGET = 2**22
_MIN_SHARE, _MAX_SHARE = 2**9, 2**16


class Sample:
    """A uniform sample, of bounded size, of the inputs that each threshold has met.

    Every row of inputs is kept with the same chance. Whenever they would be too many, that chance
    is halved, for the rows that are there already too. So a row costs one copy at the most.
    """

    def __init__(self, threshold: Tensor) -> None:
        self._shape, self._columns = threshold.shape, threshold.numel()
        self._dtype = torch.promote_types(threshold.dtype, torch.float32)
        self._varying = [dim for dim in range(-threshold.dim(), 0) if threshold.shape[dim] > 1]
        self._share = min(max(_BUDGET // max(self._columns, 1), _MIN_SHARE), _MAX_SHARE)
        self._generator = torch.Generator().manual_seed(0)
        self._chance = 1.0
        self._parts: list[Tensor] = []
        self._count = 0

    def add(self, x: Tensor) -> None:
        if self._varying != (last := list(range(-len(self._varying), 0))):
            x = x.movedim(self._varying, last)
        rows = x.reshape(-1, self._columns)
        rows = self._thin(rows, self._chance) if self._chance < 1 else rows.clone()
        self._parts.append(rows)
        self._count += rows.shape[0]
        while self._count > self._share:
            self._chance /= 2
            self._parts = [self._thin(torch.cat(self._parts), 0.5)]
            self._count = self._parts[0].shape[0]

    def quantile(self, q: float) -> Tensor:
        """Of the finite inputs, with linear interpolation. NaN where there was none."""
        rows = torch.cat(self._parts)
        rows = rows.to(torch.promote_types(rows.dtype, self._dtype))
        result = _quantile(rows.T, q)
        spoilt = rows.sum(0).isfinite().logical_not().nonzero()[:, 0]
        if len(spoilt):
            finite = rows[:, spoilt].nan_to_num(math.nan, math.nan, math.nan)
            result[spoilt] = finite.nanquantile(q, dim=0)
        return result.view(self._shape)

    def _thin(self, rows: Tensor, chance: float) -> Tensor:
        """Each row with the given chance, by drawing the gaps between those that are kept."""
        count, kept = rows.shape[0], []
        reached = -1.0
        while reached < count:
            expected = (count - reached) * chance
            gaps = torch.empty(
                int(expected + 4 * expected**0.5) + 2, dtype=torch.float64, device="cpu"
            )
            kept.append(gaps.geometric_(chance, generator=self._generator).cumsum_(0).add_(reached))
            reached = kept[-1][-1].item()
        positions = kept[0] if len(kept) == 1 else torch.cat(kept)
        return rows.index_select(0, positions[positions < count].to(rows.device, torch.int64))


def _quantile(values: Tensor, q: float) -> Tensor:
    """`values.quantile(q, 1)` by selection, which takes a fraction of the time of its sort."""
    count = values.shape[1]
    below, fraction = divmod(q * (count - 1), 1)
    tail = values.topk(count - int(below), sorted=False).values
    ends = tail.topk(min(2, tail.shape[1]), largest=False).values
    return ends[:, 0].lerp(ends[:, -1], fraction)
