"""Where every element lives. Plain arithmetic, with no tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from shardwise.distributed.mesh import Axis, Placement

# Parameters start on 16-byte boundaries, which GPU matmul kernels need to run at full speed.
_ALIGNMENT = 8


@dataclass(frozen=True)
class Span:
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def part(self, index: int, parts: int) -> "Span":
        size = len(self) // parts
        return Span(self.start + index * size, self.start + (index + 1) * size)

    def within(self, outer: "Span") -> slice:
        """The elements shared with `outer`, counted from its start. May be empty."""
        start = min(max(self.start, outer.start), outer.stop)
        stop = max(min(self.stop, outer.stop), start)
        return slice(start - outer.start, stop - outer.start)


@dataclass(frozen=True)
class FlatLayout:
    """One rank's view of a flat buffer."""

    slots: tuple[Span, ...]
    """Where each parameter lies."""
    whole: Span
    weights: Span
    """The range of the weights that this rank keeps."""
    state: Span
    """The range whose masters, gradients and optimizer state this rank keeps. It lies inside `weights`."""


def lay_out(shapes: Iterable[tuple[int, ...]], placement: Placement, rank: int) -> FlatLayout:
    slots, end = [], 0
    for shape in shapes:
        slots.append(Span(end, end + math.prod(shape)))
        end = _round_up(slots[-1].stop, _ALIGNMENT)
    whole = Span(0, _round_up(max(end, 1), _ALIGNMENT * len(placement.ranks)))
    weights = whole.part(placement.coordinate(rank, Axis.SHARD), placement.weight_shards)
    state = weights.part(placement.coordinate(rank, Axis.OPTIMIZER_SHARD), placement.optimizer_shards)
    return FlatLayout(tuple(slots), whole, weights, state)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
