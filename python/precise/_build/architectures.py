"""The GPU code in a binary, and which cards can run it."""

import os
import re
from dataclasses import dataclass

from .cards import Card, Version, dotted
from .host import BuildError

# The names that torch takes in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
_ONE = r"(\d+)\.(\d)([af]?)(\+PTX)?"


@dataclass(frozen=True, order=True)
class Architecture:
    capability: Version
    suffix: str = ""  # `a` ties the code to one capability, and `f` to one major version
    ptx: bool = False

    def __str__(self) -> str:
        return dotted(self.capability) + self.suffix + "+PTX" * self.ptx

    def nvcc_flags(self) -> list[str]:
        number = dotted(self.capability).replace(".", "") + self.suffix
        kinds = ["sm", "compute"] if self.ptx else ["sm"]
        return [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]

    def has_machine_code_for(self, card: Card) -> bool:
        if self.suffix == "a":
            return card.capability == self.capability
        return card.capability[0] == self.capability[0] and card.capability >= self.capability

    def has_ptx_for(self, card: Card) -> bool:
        return self.ptx and not self.suffix and card.capability >= self.capability


def parse(text: str) -> tuple[Architecture, ...]:
    found = set()
    for word in re.findall(r"[^;,\s]+", text):
        for name in _FAMILIES.get(word, word).split():
            if not (match := re.fullmatch(_ONE, name)):
                raise BuildError(
                    f"TORCH_CUDA_ARCH_LIST has `{word}`, which is not an architecture such as "
                    "`8.0` or `9.0+PTX`"
                )
            found.add(Architecture((int(match[1]), int(match[2])), match[3], bool(match[4])))
    return tuple(sorted(found))


# For cards that are not known. Newer ones compile the PTX when they first run a kernel.
DEFAULT = parse("7.5;8.0;9.0+PTX")


def requested() -> tuple[Architecture, ...]:
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    return () if text.strip() == "native" else parse(text)


@dataclass(frozen=True)
class Code:
    """What a binary holds. Its file is named for this, so it is known before loading."""

    toolkit: Version
    architectures: tuple[Architecture, ...]

    def __str__(self) -> str:
        return ";".join(map(str, self.architectures))

    @property
    def stem(self) -> str:
        return "_".join([f"cuda{dotted(self.toolkit)}", *map(str, self.architectures)])

    @staticmethod
    def from_stem(stem: str) -> "Code | None":
        if not (match := re.fullmatch(rf"cuda(\d+)\.(\d+)((?:_{_ONE})+)", stem)):
            return None
        return Code((int(match[1]), int(match[2])), parse(match[3].replace("_", " ")))

    def includes(self, architecture: Architecture) -> bool:
        with_ptx = Architecture(architecture.capability, architecture.suffix, ptx=True)
        return architecture in self.architectures or with_ptx in self.architectures

    def why_not_on(self, card: Card) -> str | None:
        if any(a.has_machine_code_for(card) for a in self.architectures):
            return None
        kind = f"a card of compute capability {dotted(card.capability)}"
        if not any(a.has_ptx_for(card) for a in self.architectures):
            return f"the binary has code for {self}, and none for {kind}"
        if card.driver < self.toolkit:
            return (
                f"for {kind} the binary has only PTX of CUDA {dotted(self.toolkit)}, which is "
                f"newer than the driver's {dotted(card.driver)}"
            )
        return None
