"""Running a chain of elementwise ATen ops a piece at a time, which keeps its temporaries small."""

from collections.abc import Iterator, Sequence

from torch import Tensor

# Elements in a piece. The CPU's stay in its cache; elsewhere each op must be worth its launch.
_ON_CPU, _ELSEWHERE = 2**18, 2**22


def pieces(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Matching views of tensors of one shape, in the first one's memory order."""
    first = tensors[0]
    order = sorted(range(first.dim()), key=lambda dim: -first.stride()[dim])
    if order != sorted(order):
        tensors = [tensor.permute(order) for tensor in tensors]
    return _cut(tensors, _ON_CPU if first.is_cpu else _ELSEWHERE)


def _cut(tensors: Sequence[Tensor], most: int) -> Iterator[Sequence[Tensor]]:
    first = tensors[0]
    if first.numel() <= most:
        yield tensors
    elif len(first) == 1:
        yield from _cut([tensor[0] for tensor in tensors], most)
    else:
        rows = max(1, most * len(first) // first.numel())
        for start in range(0, len(first), rows):
            yield from _cut([tensor[start : start + rows] for tensor in tensors], most)
