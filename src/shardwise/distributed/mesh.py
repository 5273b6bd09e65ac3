"""The named axes that ranks are arranged along, and a buffer's placement on them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardwise.config.schema import Zero
from shardwise.config.shards import shard_sizes
from shardwise.torch_internals import mesh_without_groups


class Axis(str, Enum):
    """The data-parallel axes, from the outermost. Ranks along all of them see different data."""

    REPLICATE = "replicate"
    """Ranks hold the same weights and state, and average their gradients."""
    OPTIMIZER_SHARD = "optimizer_shard"
    """Ranks hold the same weights, and cut their masters, gradients and optimizer state."""
    SHARD = "shard"
    """Ranks cut the weights too."""


def data_mesh(ranks: Sequence[int], *, shard: int = 1, optimizer_shard: int = 1) -> DeviceMesh:
    """Arrange these ranks along every `Axis`. Those that the two sizes leave over are replicas."""
    grid = torch.tensor(ranks, device="cpu").view(-1, optimizer_shard, shard)
    return mesh_without_groups("cpu", grid, [axis.value for axis in Axis])


def mesh_for_stage(zero: Zero, ranks: Sequence[int]) -> DeviceMesh:
    """The mesh that a config's ZeRO stage, MiCS and hpZ sizes ask for."""
    shard, optimizer_shard = shard_sizes(zero, len(ranks))
    return data_mesh(ranks, shard=shard, optimizer_shard=optimizer_shard)


def ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(mesh.mesh.flatten().tolist())


@dataclass(frozen=True)
class Placement:
    """How a flat buffer is cut among the ranks of a data mesh. Plain arithmetic, with no tensors.

    Weights are cut into `weight_shards` ranges. Masters, gradients and optimizer state cut each of those again,
    into `optimizer_shards` ranges. Whatever ranks remain hold replicas.
    """

    ranks: tuple[int, ...]
    weight_shards: int = 1
    optimizer_shards: int = 1
    reshards: bool = False
    """The full weights exist only while they are in use."""
    boxes: int = 1
    """`ranks` is so many equal runs. Each has different values, and shards and averages them by itself."""

    @classmethod
    def on(cls, mesh: DeviceMesh, *, reshards: bool) -> "Placement":
        sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True))
        return cls(ranks_of(mesh), sizes[Axis.SHARD.value], sizes[Axis.OPTIMIZER_SHARD.value], reshards)

    @property
    def state_shards(self) -> int:
        return self.weight_shards * self.optimizer_shards

    @property
    def replicas(self) -> int:
        return len(self.ranks) // (self.state_shards * self.boxes)

    def size(self, axis: Axis) -> int:
        return self._size_and_stride(axis)[0]

    def groups(self, axis: Axis) -> list[tuple[int, ...]]:
        """The sets of ranks that differ only along this axis."""
        return _groups(self.ranks, *self._size_and_stride(axis))

    def state_groups(self) -> list[tuple[int, ...]]:
        """The sets of ranks that hold one copy of the state between them, each in the order of their ranges."""
        return _state_groups(self.ranks, self.weight_shards, self.state_shards)

    def coordinate(self, rank: int, axis: Axis) -> int:
        size, stride = self._size_and_stride(axis)
        return self.ranks.index(rank) // stride % size

    def box_groups(self, axis: Axis | None) -> list[tuple[int, ...]]:
        """Those of `groups`, or with None of `state_groups`, each joined with its counterparts in the other boxes."""
        groups = self.groups(axis) if axis else self.state_groups()
        each = len(groups) // self.boxes
        return [tuple(rank for group in groups[first::each] for rank in group) for first in range(each)]

    def boxed(self, holders: Sequence[Sequence[int]]) -> "Placement":
        """The same for each box's holders, as finely as their number allows."""
        weight_shards = math.gcd(self.weight_shards, len(holders[0]))
        optimizer_shards = math.gcd(self.state_shards, len(holders[0])) // weight_shards
        ranks = tuple(rank for box in holders for rank in box)
        return Placement(ranks, weight_shards, optimizer_shards, self.reshards, len(holders))

    def resident(self) -> "Placement":
        """For weights that stay whole on every rank, while their state is cut as finely as here."""
        return Placement(self.ranks, optimizer_shards=self.state_shards, boxes=self.boxes)

    def without_state(self) -> "Placement":
        return replace(self, optimizer_shards=1)

    def _size_and_stride(self, axis: Axis) -> tuple[int, int]:
        if axis is Axis.SHARD:
            return self.weight_shards, 1
        if axis is Axis.OPTIMIZER_SHARD:
            return self.optimizer_shards, self.weight_shards
        return self.replicas, self.state_shards


# Every buffer asks for the same few, and there may be thousands of ranks.
@functools.lru_cache(64)
def _groups(ranks: tuple[int, ...], size: int, stride: int) -> list[tuple[int, ...]]:
    firsts = [place for place in range(len(ranks)) if place // stride % size == 0]
    return [ranks[first : first + stride * size : stride] for first in firsts]


@functools.lru_cache(64)
def _state_groups(ranks: tuple[int, ...], shards: int, count: int) -> list[tuple[int, ...]]:
    copies = [ranks[first : first + count] for first in range(0, len(ranks), count)]
    return [tuple(rank for shard in range(shards) for rank in copy[shard::shards]) for copy in copies]
