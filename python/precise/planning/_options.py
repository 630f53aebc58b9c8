"""The steps that could be taken, with their prices."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Container, Iterable

import torch
from torch import nn

from ._apply import checksum, tensors_of
from ._books import TINY
from ._ledger import ALWAYS, Key, Ledger, Tally
from ._observe import Observations
from ._steps import HEADROOM, Step, fold

_SCALED_HEADROOM = 16  # Scaling is free, so it leaves more than the least.


@dataclasses.dataclass(frozen=True)
class Option:
    key: Key
    bit: int
    family: tuple[object, ...]
    own_bytes: int = 0  # Besides those of `key.tensors`, which other options may keep too.
    multiply_adds: float = 0.0

    @property
    def is_free(self) -> bool:
        return not (self.key.tensors or self.own_bytes or self.multiply_adds)


class Options:
    """The options of a survey, and the budget."""

    def __init__(
        self,
        model: nn.Module,
        ledger: Ledger,
        plain: Observations,
        rounded: set[str],
        dtype: torch.dtype,
        budget: float,
    ) -> None:
        self.ledger, self.dtype, self.budget = ledger, dtype, budget
        self._model, self._plain = model, plain
        self._tensors = tensors_of(model)
        self._extra = {name: 2 * self._tensors[name].numel() for name in rounded}
        self._owners = Counter(map(id, self._tensors.values()))
        unique = {id(tensor): name for name, tensor in self._tensors.items()}
        self.cast_bytes = sum(
            self._extra.get(name, self._tensors[name].numel() * self._tensors[name].itemsize)
            for name in unique.values()
        )
        self.limit = torch.finfo(dtype).max
        self._all_multiply_adds = sum(ledger.multiply_adds.values()) or 1
        found = (self._option(key, bit) for key, bit in ledger.bits.items())
        self.all = {option.bit: option for option in found if option is not None}
        # Those that would widen a key-value cache. An offset needs its product's result wide.
        self.cached = ledger.cached & ~ALWAYS
        for key, bit in ledger.bits.items():
            if (
                key.kind == "offset"
                and ledger.bits.get(key._replace(kind="result"), 0) & ledger.cached
            ):
                self.cached |= bit

    def price(self, options: Iterable[Option], paid: Container[str] = ()) -> tuple[int, float]:
        """The extra bytes, but for the tensors that are `paid`, and the share of multiply-adds."""
        options = list(options)
        kept = {name for option in options for name in option.key.tensors if name not in paid}
        extra = sum(self._extra[name] for name in kept) + sum(o.own_bytes for o in options)
        moved = {(o.key.where, o.key.product): o.multiply_adds for o in options if o.multiply_adds}
        return extra, sum(moved.values())

    def share(self, extra_bytes: int, multiply_adds: float) -> float:
        """The least budget that allows this much."""
        return max(extra_bytes / (self.cast_bytes or 1), multiply_adds)

    def affords(self, extra_bytes: int, multiply_adds: float) -> bool:
        return self.share(extra_bytes, multiply_adds) <= self.budget * (1 + 1e-12)

    def peaks_left(self, chosen: int) -> dict[str, float]:
        """The largest value at each place that stays narrow."""
        peaks: dict[str, float] = {}
        for (mask, place), peak in self.ledger.peaks.items():
            if not mask & chosen:
                peaks[place] = max(peaks.get(place, 0.0), peak)
        for option in self.all.values():
            key = option.key
            if key.kind == "scale" and option.bit & chosen:
                tally = self.ledger.products[key.where, key.product]
                exponents = self._exponents(tally)
                scaled = [peak * 2.0 ** exponents[i] for i, peak in tally.peaks.items()]
                place = f"the scaled product in {key.where or 'the model'}"
                peaks[place] = max(*scaled, tally.result_peak * 2.0 ** sum(exponents))
        return peaks

    def steps(self, chosen: int, reasons: dict[int, str]) -> list[Step]:
        """The steps of the chosen options, less those that others imply."""
        options = [option for bit, option in self.all.items() if bit & chosen]
        taken = {(o.key.kind, o.key.where, o.key.product) for o in options}
        implied_by = {
            "result": ("scale", "operands", "widen"),
            "scale": ("operands", "widen"),
            "offset": ("widen",),
            "operands": ("widen",),
        }
        steps: list[Step] = []
        kept: set[str] = set()
        for option in options:
            kind, where, _, product, _ = option.key
            if not any((other, where, product) in taken for other in implied_by.get(kind, ())):
                steps += self._steps(option, reasons.get(option.bit, ""), kept)
        return steps + self._keep_caches_narrow(chosen)

    def widen(self, module: str, why: str) -> Step:
        """The step that widens a module and all that is under it."""
        prefix = f"{module}." if module else ""
        tensors = {id(self._tensors[n]): n for n in self._extra if n.startswith(prefix)}
        counts = self.ledger.multiply_adds
        moved = sum(count for name, count in counts.items() if f"{name}.".startswith(prefix))
        return Step(
            "widen",
            module,
            why=why,
            extra_bytes=sum(self._extra[name] for name in tensors.values()),
            multiply_adds=moved / self._all_multiply_adds,
        )

    def _option(self, key: Key, bit: int) -> Option | None:
        owner = key.where.rpartition(".")[0] if key.kind == "pin" else key.where
        kind = None if key.kind == "input" else type(self._model.get_submodule(owner))
        option = Option(key, bit, (key.kind, fold(key.where), key.op, key.product, kind))
        if key.kind in ("input", "pin", "compute", "result"):
            return option
        tally = self.ledger.products[key.where, key.product]
        if key.kind == "scale":
            return option if any(self._exponents(tally)) else None
        if key.kind == "offset":
            offset = tally.offset()
            return (
                None if offset is None else dataclasses.replace(option, own_bytes=4 * len(offset))
            )
        moved = tally.multiply_adds / self._all_multiply_adds
        return dataclasses.replace(option, multiply_adds=moved)

    def _exponents(self, tally: Tally) -> tuple[int, ...]:
        if self.dtype != torch.float16 or not tally.peaks:
            return ()

        def to_fit(peak: float) -> int:
            return -math.ceil(math.log2(peak * _SCALED_HEADROOM / self.limit))

        exponents = [0] * (max(tally.peaks) + 1)
        for index, peak in tally.peaks.items():
            if peak * HEADROOM > self.limit:
                exponents[index] = to_fit(peak)
            elif peak < TINY:
                exponents[index] = min(-math.ceil(math.log2(peak)), 60)
        result = tally.result_peak * 2.0 ** sum(exponents)
        for _ in range(-to_fit(result) if result * HEADROOM > self.limit else 0):
            largest = max(tally.peaks, key=lambda i: tally.peaks[i] * 2.0 ** exponents[i])
            exponents[largest] -= 1
        return tuple(exponents)

    def _steps(self, option: Option, why: str, kept: set[str]) -> list[Step]:
        kind, where, op, product, tensors = option.key
        fresh = [name for name in tensors if name not in kept]
        kept.update(fresh)
        pins = [Step("pin", name, why=why, extra_bytes=self._extra[name]) for name in fresh]
        step = Step(kind, where, op, product, why=why, multiply_adds=option.multiply_adds)
        if kind == "pin":
            return pins
        if kind == "widen":
            module = self._model.get_submodule(where)
            own = {id(tensor) for tensor in tensors_of(module).values()}
            is_whole = own == {id(self._tensors[name]) for name in tensors}
            is_whole = is_whole and all(self._owners[identity] == 1 for identity in own)
            if is_whole and not any(module.named_children()) and self._plain.has_one_product(where):
                return [dataclasses.replace(step, extra_bytes=sum(p.extra_bytes for p in pins))]
            return [*pins, dataclasses.replace(step, kind="operands")]
        if kind == "scale":
            exponents = self._exponents(self.ledger.products[where, product])
            return [dataclasses.replace(step, exponents=exponents)]
        if kind == "offset":
            tally = self.ledger.products[where, product]
            offset = tally.offset()
            assert offset is not None
            assert tally.weight is not None
            step = dataclasses.replace(
                step,
                tensor=tally.weight,
                checksum=checksum(self._tensors[tally.weight], self.dtype),
                values=offset.to("cpu", torch.float32),
                extra_bytes=option.own_bytes,
            )
        return [step]

    def _keep_caches_narrow(self, chosen: int) -> list[Step]:
        """A module that casts to its input's dtype, as rotary tables do, would widen the keys."""
        ledger = self.ledger
        if self.cached & chosen:
            return []
        modules = {
            module: None
            for bit, (module, inputs) in ledger.followers.items()
            if bit & ledger.cached
            and inputs & chosen
            and not any(f"{name}.".startswith(f"{module}.") for name in ledger.attention)
            and module
        }
        why = "it casts to their dtype, which would make a key-value cache float32"
        return [Step("narrow", module, why=why) for module in modules]
