"""Decides which binary this process uses, and whether a better one is worth building first."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from . import architectures, cache, cards, host, toolkit
from .architectures import Code
from .host import BuildError
from .toolkit import Cuda


@dataclass(frozen=True)
class Choice:
    library: Path | None  # the best that exists
    better: Cuda | None = None  # a build that would do better
    obstacle: str | None = None  # why CUDA kernels that are wanted cannot be built


def may_build() -> bool:
    return os.environ.get("PRECISE_NO_BUILD") != "1"


def _merit(code: Code | None) -> tuple[int, int]:
    """How many of the requested architectures it has, and how many kinds of card can run it."""
    if code is None:
        return -1, -1
    return (
        sum(map(code.includes, architectures.requested())),
        sum(code.why_not_on(card) is None for card in cards.installed()),
    )


def choose(
    *,
    with_cuda: bool = False,
    retry: bool = False,
    unloadable: Collection[Path] = (),
    portable: bool = False,
) -> Choice:
    """Builds nothing.

    Args:
        with_cuda: Want CUDA kernels even if no card is visible and no architecture is requested.
        retry: Propose a CUDA build even if the same one has failed before.
        unloadable: Binaries to pass over.
        portable: Also pass over those that serve only this processor's instruction set.
    """
    found = [library for library in cache.binaries() if library not in unloadable]
    found = [library for library in found if not (portable and cache.only_isa(library))]
    cpu = next((library for library in found if library.stem == "cpu"), None)
    if toolkit.why_unwanted():
        return Choice(cpu)
    codes = {library: code for library in found if (code := Code.from_stem(library.stem))}
    best = next(iter(codes), cpu)
    try:
        requested = architectures.requested()
        best = max(codes, key=lambda library: _merit(codes[library]), default=cpu)
        merit = _merit(codes.get(best) if best else None)
        # Cards that the user's list leaves out are no reason to build again.
        enough = merit[0] == len(requested) if requested else merit[1] == len(cards.installed())
        if enough or not (with_cuda or requested or cards.any_visible()):
            return Choice(best)
        if not may_build():
            raise BuildError("PRECISE_NO_BUILD=1 forbids building them")
        tools = toolkit.find()
        cuda = Cuda(tools, toolkit.code_to_build(tools))
        _check_worth_building(cuda, merit, retry, unloadable)
    except BuildError as obstacle:
        return Choice(best, obstacle=str(obstacle))
    return Choice(best, better=cuda)


def _check_worth_building(
    cuda: Cuda, to_beat: tuple[int, int], retry: bool, unloadable: Collection[Path]
) -> None:
    if _merit(cuda.code) <= to_beat:
        raise BuildError(f"this nvcc would do no better: it can build only {cuda.code}")
    for library in cache.places_for(cuda):
        if library in unloadable:
            raise BuildError(f"{library} cannot be loaded")
    host.check_tools()
    if not retry and (failure := cache.earlier_failure(cuda)):
        raise BuildError(f"{failure} `python -m precise build` tries again")


def obtain(choice: Choice, *, portable: bool = True) -> Choice:
    """Builds what `choice` lacks. A failed CUDA build still leaves the CPU kernels.

    Raises BuildError if there is no binary to be had.
    """
    obstacle = choice.obstacle
    if choice.better is not None:
        try:
            return Choice(cache.build(choice.better, portable=portable))
        except BuildError as error:
            obstacle = f"{error} `python -m precise build` tries again"
    if choice.library is None and not may_build():
        raise BuildError(
            f"no binary matches torch {torch.__version__}, and PRECISE_NO_BUILD=1 forbids building "
            "one. Unset it and run `python -m precise build`."
        )
    return Choice(choice.library or cache.build(None, portable=portable), obstacle=obstacle)
