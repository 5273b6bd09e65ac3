"""Where every element lives. Plain arithmetic, with no tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from shardwise.config.schema import Zero
from shardwise.errors import ConfigError

# Parameters start on 16-byte boundaries, which GPU matmul kernels need to run at full speed.
_ALIGNMENT = 8

Axis = Literal["replicas", "spread", "weight_shards"]


@dataclass(frozen=True)
class Placement:
    """How a buffer is cut among the ranks, which form a grid of replicas x spread x weight_shards.

    Weights rest cut into `weight_shards` ranges. Masters, gradients and optimizer state cut each of those again,
    into `spread` ranges. Whatever ranks remain hold replicas.
    """

    ranks: tuple[int, ...]
    weight_shards: int = 1
    spread: int = 1
    reshards: bool = False
    """The full weights exist only while they are in use."""

    @property
    def state_shards(self) -> int:
        return self.weight_shards * self.spread

    @property
    def replicas(self) -> int:
        return len(self.ranks) // self.state_shards

    def teams(self, axis: Axis) -> list[list[int]]:
        """The groups of ranks that differ only along this axis."""
        stride, size = self._stride(axis), getattr(self, axis)
        firsts = [place for place in range(len(self.ranks)) if place // stride % size == 0]
        return [list(self.ranks[first : first + stride * size : stride]) for first in firsts]

    def coordinate(self, rank: int, axis: Axis) -> int:
        return int(self.ranks.index(rank) // self._stride(axis) % getattr(self, axis))

    def resident(self) -> "Placement":
        """For weights that stay whole on every rank, while their state is cut as finely as here."""
        return Placement(self.ranks, spread=self.state_shards)

    def without_state(self) -> "Placement":
        return replace(self, spread=1)

    def _stride(self, axis: Axis) -> int:
        return {"weight_shards": 1, "spread": self.weight_shards, "replicas": self.state_shards}[axis]


def placement_for(zero: Zero, world_size: int) -> Placement:
    ranks = tuple(range(world_size))
    state_shards = zero.mics_shard_size if zero.mics_shard_size > 0 else world_size
    if zero.stage == 0:
        return Placement(ranks)
    if world_size % state_shards:
        raise ConfigError(f"mics_shard_size {state_shards} does not divide the {world_size} rank(s) of this job")
    if zero.stage < 3:
        return Placement(ranks, spread=state_shards)
    weight_shards = zero.zero_hpz_partition_size if zero.zero_hpz_partition_size > 1 else state_shards
    if state_shards % weight_shards:
        raise ConfigError(
            f"zero_hpz_partition_size {weight_shards} does not divide the {state_shards} rank(s) that share the model"
        )
    return Placement(ranks, weight_shards, state_shards // weight_shards, reshards=True)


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
    weights = whole.part(placement.coordinate(rank, "weight_shards"), placement.weight_shards)
    state = weights.part(placement.coordinate(rank, "spread"), placement.spread)
    return FlatLayout(tuple(slots), whole, weights, state)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
