"""Choosing options by their predicted error. See Note [Rounding as a covering problem]."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from .._core.tensors import dtype_name
from ._ledger import ALWAYS, bits_of
from ._options import Option, Options
from ._steps import HEADROOM, fold

_LITTLE = 0.02  # Steps that change the squared error by a smaller share than this buy little,
_ALL_LITTLE = 0.12  # as long as together they change it by less than this.
_CACHE_GAIN = 3  # A key-value cache in float32 must divide the squared error by this,
_AMPLE = 0.25  # unless the budget is at least this.
# A free step still takes a little time. These only order the steps that are tried for dropping.
_FREE = {"compute": 8e-9, "scale": 4e-9, "input": 2e-9, "result": 1e-9}


class Search:
    """Choices are masks of options.

    Args:
        options: What can be chosen.
        measured: The plain cast's squared error, if it is known in the survey's units.
    """

    def __init__(self, options: Options, measured: float | None) -> None:
        self._options = options
        ledger = options.ledger
        costs = defaultdict(float, ledger.costs)
        smooth, flips = sum(costs.values()), sum(ledger.flips.values())
        if flips > 0:
            # They are charged with whatever error the gradients do not explain.
            due = smooth if measured is None else max(measured - 3 * smooth, smooth / 3)
            for mask, cost in ledger.flips.items():
                costs[mask] += cost * (due or 1.0) / flips
        self._terms = [(mask, cost) for mask, cost in costs.items() if cost]
        self._floor = 1e-9 * self.predict(ALWAYS) or 1e-300  # Below it is float32's own noise.
        # What overflows, largest first.
        self.needs = sorted(
            (
                (peak, mask, place)
                for (mask, place), peak in ledger.peaks.items()
                if peak * HEADROOM > options.limit
            ),
            reverse=True,
        )

    def predict(self, chosen: int) -> float:
        return max(sum([cost for mask, cost in self._terms if not mask & chosen]), 0.0)

    def best(self, spare_cache: bool = True) -> int:
        """All that helps, as far as the budget goes."""
        everything = self._fill(0)
        cached = self._options.cached
        if not (spare_cache and cached and self._options.budget < _AMPLE):
            return everything
        sparing = self._fill(cached)
        is_worth_it = _CACHE_GAIN * self.predict(everything) < self.predict(sparing)
        return everything if is_worth_it else sparing

    def prune(self, chosen: int) -> int:
        """`chosen` without what buys little."""
        ceiling = (1 + _ALL_LITTLE) * self.predict(chosen) + self._floor

        def is_little(before: float, after: float) -> bool:
            return after <= min(ceiling, (1 + _LITTLE) * before + self._floor)

        chosen = [chosen, *self._drop(chosen, self._families(chosen), is_little)][-1]
        return self._thin(chosen)

    def ladder(self, chosen: int) -> list[int]:
        """Ever cheaper choices, from `chosen` down to what overflow demands."""
        costly = [[option] for option in self._chosen(chosen) if not option.is_free]
        free = [family for family in self._families(chosen) if family[0].is_free]
        return [chosen, *self._drop(chosen, costly + free, lambda before, after: True)]

    def unmet(self, chosen: int) -> list[tuple[float, str, float | None]]:
        """What still overflows: its peak, its place, and the budget that it would take."""
        unmet = []
        for peak, mask, place in self.needs:
            if not mask & chosen:
                cheapest = self._cheapest(mask)
                unmet.append((peak, place, None if cheapest is None else self._share([cheapest])))
        return unmet

    def largest_left(self, chosen: int) -> list[str]:
        """In words, the family of options that would help most, if any would."""
        error = self.predict(chosen) + self._floor
        families = self._families(~chosen)
        best = min(families, key=lambda family: self.predict(chosen | _mask(family)), default=None)
        if best is None or (gain := 1 - self.predict(chosen | _mask(best)) / error) < _LITTLE:
            return []
        where = fold(best[0].key.where) if len(best) > 1 else best[0].key.where
        return [
            f"about {gain:.0%} of what is left comes from {where or 'the model itself'}, and "
            f"float32 there takes a budget of {self._share([*self._chosen(chosen), *best]):.2g}"
        ]

    def reasons(self, chosen: int, power: int) -> dict[int, str]:
        """Why each chosen option is there. Repeated layers share a reason."""
        reasons, error = {}, self.predict(chosen) + self._floor
        limit = f"{dtype_name(self._options.dtype)} ends at {self._options.limit:,.5g}"
        for family in self._families(chosen):
            bits = _mask(family)
            served = [need for need in self.needs if need[1] & bits]
            alone = [need for need in served if not need[1] & chosen & ~bits]
            growth = ((self.predict(chosen & ~bits) + self._floor) / error) ** (1 / (power or 2))
            if alone or (served and growth < 1 + _LITTLE):
                peak, _, place = (alone or served)[0]
                why = f"{place} reaches {peak:,.6g}, and {limit}"
            elif growth < 1.995:
                why = f"without it the error is estimated {growth - 1:.0%} higher"
            else:
                why = f"without it the error is estimated {float(f'{growth:.2g}'):,g} times higher"
            reasons.update({option.bit: why for option in family})
        return reasons

    def _chosen(self, chosen: int) -> list[Option]:
        return [option for bit, option in self._options.all.items() if bit & chosen]

    def _families(self, chosen: int) -> list[list[Option]]:
        families = defaultdict(list)
        for option in self._chosen(chosen):
            families[option.family].append(option)
        return list(families.values())

    def _share(self, options: Iterable[Option]) -> float:
        return self._options.share(*self._options.price(options))

    def _cheapest(self, mask: int) -> Option | None:
        """Of equals, the one nearest to the value, which widens least else."""
        offered = [self._options.all[bit] for bit in bits_of(mask) if bit in self._options.all]
        return min(offered[::-1], key=lambda option: self._share([option]), default=None)

    def _fill(self, banned: int) -> int:
        options = self._options.all.values()
        chosen = ALWAYS | _mask(o for o in options if o.is_free and not o.bit & banned)
        bought: list[Option] = []
        for _, mask, _ in self.needs:
            option = None if mask & chosen else self._cheapest(mask)
            if option is not None and self._options.affords(
                *self._options.price([*bought, option])
            ):
                chosen |= option.bit
                bought.append(option)
        # Buying by gain for the price can leave no room for one large gain, so try by gain too.
        tries = [self._buy(chosen, bought, banned, weight) for weight in (1, 0)]
        return min(tries, key=self.predict)

    def _buy(self, chosen: int, bought: list[Option], banned: int, weight: int) -> int:
        terms = defaultdict(list)
        for mask, cost in self._terms:
            for bit in bits_of(0 if mask & chosen else mask & ~banned):
                if bit in self._options.all:
                    terms[bit].append((mask, cost))

        def gain(bit: int) -> float:
            return sum(cost for mask, cost in terms[bit] if not mask & chosen)

        def rank(bit: int) -> float:
            return -gain(bit) / (self._share([self._options.all[bit]]) + 1e-12) ** weight

        extra, moved = self._options.price(bought)
        kept = {name for option in bought for name in option.key.tensors}
        error = self.predict(chosen)
        queue = sorted((rank(bit), bit) for bit in terms)
        while queue:
            bit = heapq.heappop(queue)[1]
            if queue and rank(bit) > queue[0][0]:
                heapq.heappush(queue, (rank(bit), bit))
                continue
            option = self._options.all[bit]
            more, also = self._options.price([option], kept)
            fits = self._options.affords(extra + more, moved + also)
            if fits and gain(bit) > 1e-5 * error + self._floor:
                error -= gain(bit)
                chosen, extra, moved = chosen | bit, extra + more, moved + also
                kept.update(option.key.tensors)
        return chosen

    def _without(self, chosen: int, bits: int) -> int:
        """`chosen` less `bits`, but for those that overflow demands."""
        left = chosen & ~bits
        for _, mask, _ in self.needs[::-1]:
            if not mask & left and (serving := mask & chosen):
                left |= 1 << serving.bit_length() - 1
        return left

    def _drop(
        self, chosen: int, moves: list[list[Option]], accept: Callable[[float, float], bool]
    ) -> Iterator[int]:
        """Drop each move that is accepted, the worst value for its price first."""
        masks = [_mask(move) for move in moves]
        prices = [self._share(m) + len(m) * _FREE.get(m[0].key.kind, 1e-8) for m in moves]
        error = self.predict(chosen)

        def rank(index: int) -> float:
            loss = self.predict(self._without(chosen, masks[index])) - error
            return (max(loss, 0.0) + 1e-4 * error + self._floor) / prices[index]

        queue = sorted((rank(index), index) for index in range(len(moves)))
        while queue:
            index = heapq.heappop(queue)[1]
            if queue and (now := rank(index)) > 1.5 * queue[0][0]:
                heapq.heappush(queue, (now, index))
                continue
            left = self._without(chosen, masks[index])
            if left != chosen and accept(error, after := self.predict(left)):
                chosen, error = left, after
                yield chosen

    def _thin(self, chosen: int) -> int:
        """Drop the members of a family that have no part in what it buys."""
        alone: dict[int, float] = defaultdict(float)
        for mask, cost in self._terms:
            if (serving := mask & chosen).bit_count() == 1:
                alone[serving] += cost
        for family in self._families(chosen):
            error = self.predict(chosen)
            slack = _LITTLE / 10 * error + self._floor
            idle = _mask(o for o in family if alone[o.bit] < slack / len(family))
            left = self._without(chosen, idle)
            if left != chosen and self.predict(left) <= error + slack:
                chosen = left
        return chosen


def _mask(options: Iterable[Option]) -> int:
    return sum(option.bit for option in options)
