"""Times rivals in turns, so that drift in the machine's speed falls on all of them alike."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from .case import BACKWARD, FORWARD, Case, Rival

# Does what a call needs beforehand, untimed, and returns the call.
Prepare = Callable[[], Callable[[], object]]

SAMPLE_SECONDS = 0.01
MAX_CALLS = 1000
# A call this long leaves nothing of the one before it in the caches.
LONG_SECONDS = 0.05


def inputs_for(case: Case, device: str) -> list[Tensor]:
    """On a GPU, enough inputs to take in turn that none is still in L2 when its turn returns."""
    first = case.new_input(device)
    count = min(8, max(2, math.ceil(2**28 / first.nbytes))) if device == "cuda" else 1
    return [first, *(case.new_input(device) for _ in range(count - 1))]


def preparation(rival: Rival, inputs: Sequence[Tensor], which: str) -> Prepare:
    leaves = [operand for operand in rival.operands if operand.requires_grad]
    if which == FORWARD:
        detached = itertools.cycle([x.detach() for x in inputs])
        operands = [operand.detach() for operand in rival.operands]
        return lambda: partial(rival.function, next(detached), *operands)

    grads = [torch.randn_like(rival.function(x, *rival.operands)) for x in inputs]
    turns = itertools.cycle(zip(inputs, grads, strict=True))

    def prepare() -> Callable[[], object]:
        x, grad = next(turns)
        if which == BACKWARD:
            return partial(
                torch.autograd.grad, rival.function(x, *rival.operands), [x, *leaves], grad
            )
        return lambda: torch.autograd.grad(rival.function(x, *rival.operands), [x, *leaves], grad)

    return prepare


def seconds_per_call(prepare: Prepare, calls: int, device: str, warm_up: bool = True) -> float:
    timed = [prepare() for _ in range(calls + warm_up)]
    if warm_up:
        # This leaves the caches and the allocator as the rival would in a loop of its own, and
        # keeps a GPU busy while the timed calls are queued.
        timed.pop(0)()
    if device == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for call in timed:
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / calls
    began = time.perf_counter()
    for call in timed:
        call()
    return (time.perf_counter() - began) / calls


def interleaved(
    rivals: Mapping[str, Prepare], device: str, rounds: int, max_calls: int = MAX_CALLS
) -> dict[str, tuple[float, float]]:
    """Each rival's median time, and its interquartile range as a fraction of that.

    A rival with long calls takes fewer turns, spread over the rounds: as many as fit in 0.2 s a
    round, or three if it is so much slower than the first rival that no more would tell.
    """
    once = {name: seconds_per_call(prepare, 1, device) for name, prepare in rivals.items()}
    first = next(iter(once.values()))

    def turns(seconds: float) -> int:
        is_far_behind = seconds > max(LONG_SECONDS, 4 * first)
        return min(rounds, 3 if is_far_behind else max(3, int(0.2 * rounds / seconds)))

    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(rounds):
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            if len(samples[name]) * rounds < (turn + 1) * turns(once[name]):
                calls = min(math.ceil(SAMPLE_SECONDS / once[name]), max_calls)
                warm_up = device == "cuda" or once[name] < LONG_SECONDS
                samples[name].append(seconds_per_call(rivals[name], calls, device, warm_up))
    quartiles = {
        name: statistics.quantiles(times, method="inclusive") for name, times in samples.items()
    }
    return {
        name: (median, (high - low) / median) for name, (low, median, high) in quartiles.items()
    }


def saved_bytes(rival: Rival, x: Tensor) -> int:
    """The size of all storages that one call keeps for backward."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        rival.function(x, *rival.operands)
    return sum(storages.values())
