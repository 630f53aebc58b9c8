"""Slopes with error bounds, from samples of a function along a line.

Note [The ladder]
No single step suits a low-precision function: a small one drowns in rounding, a large one meets
curvature, kinks and the edge of the domain. So each line is sampled on both sides at a geometric
ladder of steps, from about one unit in the last place to a few times the input's own size, and
every output gets a central difference at every level, with a bound of three parts:

    noise       2 sigma / step, where sigma is the largest of the outputs' rounding, the grid that
                they are seen to lie on, and the scatter of the lowest levels about a parabola;
    curvature   from the change of the slope between this level and the next;
    kink        the gap between the one-sided slopes, less the part that shrinks with the step.

A level counts only if its slope agrees with all the levels below it, within their noise.
"""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from .._precision import Precision, binade, typical

LEVELS = 12
# Each side has one more sample, just beyond this level. It tells a dead zone from a staircase.
_TWIN = LEVELS - 3
SAMPLES = 2 * (LEVELS + 1)
# The level whose step vouches for an output that never moved.
STILL_LEVEL = LEVELS - 4

_NOISE_LEVELS = 3
# From this level up, the steps of a wide dtype are large enough for bfloat16 arithmetic.
_COARSE_LEVEL = 5
# No supported dtype rounds a value by this fraction of itself.
_BEYOND_ROUNDING = 2.0**-6


def ladder(smallest: Tensor, largest: Tensor, magnitude: Tensor, precision: Precision) -> Tensor:
    """Steps `[LEVELS + 1, N]` for points of the given magnitudes. The last row is the twin."""
    exponents = torch.linspace(0, 1, LEVELS, dtype=torch.float64, device="cpu")[:, None]
    steps = smallest * (largest / smallest) ** exponents
    twin = steps[_TWIN] + precision.smallest_step * (magnitude + steps[_TWIN])
    return torch.cat([steps, twin[None]])


def have_moved(samples: Tensor, centre: Tensor) -> Tensor:
    """Whether each output changed anywhere, or is not defined next to the point."""
    centre = centre.to(samples.dtype)
    undefined = samples.isnan()
    edge = undefined[: 2 * (STILL_LEVEL + 1)].any(0)
    return ((samples != centre) & ~undefined).any(0) | edge


def still_bound(centre: Tensor, steps: Tensor, precision: Precision) -> Tensor:
    """The slope that could hide in an output that never moved."""
    return precision.ulp(centre) / steps[STILL_LEVEL]


@dataclass(frozen=True)
class Slopes:
    """Estimates for N outputs. A bound is infinite where there is no estimate."""

    slope: Tensor
    bound: Tensor
    level: Tensor
    # At a kink, a jump or an edge of the domain.
    rough: Tensor
    # Constant next to the point, and then changing by more than a rounding: the slope may be 0.
    flat: Tensor
    # Flat, and a staircase further out.
    stepped: Tensor
    # The slope is the trend of stairs that are too wide to be rounding.
    coarse: Tensor
    # Positive evidence of a zero slope, as opposed to a slope that is lost in the noise.
    still: Tensor
    # Still, or never further from the centre than rounding explains.
    quiet: Tensor

    @classmethod
    def cat(cls, parts: list["Slopes"]) -> "Slopes":
        return cls(*(torch.cat([getattr(p, f.name) for p in parts]) for f in fields(cls)))


@dataclass(frozen=True)
class _Levels:
    """Slopes and bounds `[levels, N]`, and what they say of each output."""

    slope: Tensor
    bound: Tensor
    best: Tensor
    rough: Tensor
    scatter: Tensor


def _pick(table: Tensor, level: Tensor) -> Tensor:
    return table.gather(0, level[None])[0]


def _grid(values: Tensor) -> Tensor:
    """The largest power of two that divides a whole column: it survives a cancellation."""
    digits = values.view(torch.int64) | (1 << 52)
    lowest_bit = (digits & -digits).double() * 2.0**-52 * binade(values)
    return lowest_bit.where(lowest_bit > 0, math.inf).amin(0).nan_to_num(posinf=0.0)


def _read(
    centre: Tensor, plus: Tensor, minus: Tensor, steps: Tensor, grain: Tensor, precision: Precision
) -> _Levels:
    slope = (plus - minus) / (2 * steps)
    gap = ((plus - centre) + (minus - centre)) / (2 * steps)
    ratio = steps[:-1] / steps[1:]
    drift = (slope[:-1] - slope[1:]).abs()
    bend = (gap[:-1] - gap[1:] * ratio).abs()
    steady = (gap[:-1] - gap[1:]).abs() < gap[:-1].abs() / 4
    slope, gap, steps = slope[:-1], gap[:-1].abs(), steps[:-1]

    scatter = (torch.maximum(drift, bend) * steps)[:_NOISE_LEVELS].amax(0)
    size = torch.maximum(plus[:-1].abs(), minus[:-1].abs())
    rounding = torch.maximum(precision.ulp(size), grain) / steps
    noise = torch.maximum(rounding, 2 * scatter / steps)
    # For a cubic, the drift is (1 / ratio^2 - 1) times this level's error. For a kink at the
    # point, the bend is (1 - ratio) times the half gap. Both are taken with a margin.
    curvature = drift * (3 / (ratio**-2 - 1)).clamp_max(1.25)
    bound = noise + curvature + 1.125 * bend / (1 - ratio)

    low, high = slope - 1.5 * noise, slope + 1.5 * noise
    for k in range(1, len(slope)):
        low[k], high[k] = torch.maximum(low[k], low[k - 1]), torch.minimum(high[k], high[k - 1])
    bound = bound.where((low <= high) & bound.isfinite(), math.inf)

    # The smallest step that is about as good as any, or better than a backward has to be.
    good = (bound <= 1.2 * bound.amin(0)) | (bound <= precision.slack / 2 * slope.abs())
    best = good.byte().argmax(0)

    least = _pick(bound, best)
    erratic = (least > _pick(slope.abs() + gap, best) / 2) & (least > 8 * _pick(rounding, best))
    # Noise about a zero slope is harmless if it is tiny beside the slopes further out.
    above = torch.arange(len(slope), device="cpu")[:, None] > best
    erratic &= 1024 * least > ((slope.abs() + gap).nan_to_num(0, 0) * above).amax(0)
    # A gap that stays the same over three levels is neither curvature nor noise.
    kinked = steady[:-1] & steady[1:] & (gap > 4 * rounding)[:-1]
    kinked &= ~above[:-1]
    return _Levels(slope, bound, best, erratic | kinked.any(0) | least.isinf(), scatter)


def _scales_disagree(fine: _Levels, coarse: _Levels, size: Tensor) -> Tensor:
    """The sign of a wide function that rounds some of its terms to 16 bits.

    Small steps do not move such a term, and so measure a clean slope that leaves it out.
    """
    distance = (_pick(fine.slope, fine.best) - _pick(coarse.slope, coarse.best)).abs()
    differs = distance > _pick(fine.bound, fine.best) + _pick(coarse.bound, coarse.best)
    return differs & ~coarse.rough & (coarse.scatter < _BEYOND_ROUNDING * size)


def _widest_tread(steps: Tensor, precision: Precision) -> Tensor:
    """That of rounding: after a cancellation, as in log(1 + x), or to a narrower format."""
    reach, magnitude = steps[-1] / 4, steps[0] / precision.smallest_step
    cancelled = min(512 * precision.eps, precision.target) * reach
    return torch.maximum(cancelled, precision.tread * magnitude)


class Estimator:
    """Reads `samples[SAMPLES, N]`, taken at plus and then minus each step from `centre[N]`.

    `narrow` says that the function is known to use 16-bit arithmetic inside a wider dtype. The
    attribute of that name says whether it is known now.
    """

    def __init__(
        self, centre: Tensor, samples: Tensor, steps: Tensor, precision: Precision, narrow: bool
    ) -> None:
        samples = samples.where(samples.isfinite(), math.nan)
        sides = samples.view(LEVELS + 1, 2, -1).transpose(0, 1).contiguous()
        plus, minus = sides[:, :LEVELS]
        steps = steps[:LEVELS]
        moves = (sides[:, :LEVELS] - centre).abs().nan_to_num(nan=0.0)
        twins = (sides[:, LEVELS] - sides[:, _TWIN]).abs()
        ulp = precision.ulp(centre)

        # Where the smallest step changes nothing, the lowest levels show no noise. If both sides
        # move further out, the smallest change seen anywhere is the height of one stair.
        first_move = moves.where(moves > 0, math.inf).amin((0, 1))
        stair = torch.minimum(first_move, twins.where(twins > 0, math.inf).amin(0))
        stuck = sides[:, 0] == centre
        two_sided = (moves.amax(1) > 0).all(0)
        grain = torch.maximum(_grid(samples), stair.where(stuck.any(0) & two_sided, 0.0))

        levels = _read(centre, plus, minus, steps, grain, precision)
        riding = torch.zeros_like(two_sided)  # Stairs on top of a slope, as in round(x) + x.
        if not precision.is_16_bit:
            upper = slice(_COARSE_LEVEL, None)
            coarse = _read(centre, plus[upper], minus[upper], steps[upper], grain, precision)
            size = centre.abs() + moves[:, _TWIN].amax(0)
            differs = _scales_disagree(levels, coarse, size)
            narrow = narrow or 8 * int(differs.sum()) >= len(differs)
            if narrow:
                riding = differs & (coarse.scatter > precision.tread / 2 * centre.abs())
                unused = torch.full_like(levels.bound[:_COARSE_LEVEL], math.inf)
                bound, best = torch.cat([unused, coarse.bound]), coarse.best + _COARSE_LEVEL
                levels = replace(coarse, slope=levels.slope, bound=bound, best=best)
            else:
                levels = replace(levels, rough=levels.rough | differs)

        # An output that the input cannot reach, as a bias cannot pass a batch norm, still trembles
        # with the rounding of what cancels. A slope would grow with the step; this does not.
        furthest = moves.amax((0, 1))
        is_faint = furthest <= 2 * precision.slack * centre.abs().clamp_min(typical(centre))
        trembles = is_faint & (furthest <= 32 * moves[:, :_COARSE_LEVEL].amax((0, 1)))
        trembles &= ~samples.isnan().any(0) & (not precision.is_16_bit)
        if trembles.any():
            bound = levels.bound.where(~trembles, 2 * furthest / steps[:-1])
            best = levels.best.masked_fill(trembles, STILL_LEVEL)
            levels = replace(levels, bound=bound, best=best, rough=levels.rough & ~trembles)

        self.narrow = narrow
        self._levels = levels
        self._precision = precision
        self._flat = stuck.all(0) & (first_move >= 4 * ulp) & ~trembles
        self._stepped = self._flat & two_sided & (twins == 0).any(0)
        slope, bound = _pick(levels.slope, levels.best), _pick(levels.bound, levels.best)
        is_wide = stair > slope.abs() * _widest_tread(steps, precision)
        self._coarse = (self._flat & two_sided & is_wide) | riding
        steepest = (moves / steps).amax((0, 1))
        self._still = (self._flat & (first_move > _BEYOND_ROUNDING * centre.abs())) | (
            (slope.abs() <= bound) & (bound <= precision.target * steepest) & ~self._stepped
        )
        self._still |= trembles
        self._quiet = self._still | is_faint | (furthest <= 4 * torch.maximum(ulp, levels.scatter))

    def common_level(self) -> int:
        """The one level that serves the most outputs well."""
        levels = self._levels
        relative = (levels.bound / levels.slope.abs()).nan_to_num(nan=math.inf, posinf=math.inf)
        merit = 1 / (relative.clamp_min(self._precision.slack / 2) + self._precision.target / 16)
        merit = merit[:, ~levels.rough].sum(1)
        return int(merit.argmax() if merit.any() else levels.best.median())

    def slopes(self, level: int | None = None) -> Slopes:
        """The estimates at one level, or each at its own best."""
        levels = self._levels
        chosen = levels.best if level is None else torch.full_like(levels.best, level)
        bound = _pick(levels.bound, chosen).masked_fill(levels.rough, math.inf)
        slope = _pick(levels.slope, chosen).where(bound.isfinite(), 0.0)
        kinds = levels.rough, self._flat, self._stepped, self._coarse, self._still, self._quiet
        return Slopes(slope, bound, chosen, *kinds)
