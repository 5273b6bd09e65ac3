"""How the ranks of a job are arranged along the axes that split a model or its batch."""

from dataclasses import dataclass
from enum import Enum

from shardwise.config.schema import Config


class Dim(str, Enum):
    """From the outermost, so the ranks of a tensor group are consecutive."""

    PIPELINE = "pipeline"
    """Ranks hold different layers, and work on the same batch."""
    DATA = "data"
    """Ranks work on different batches."""
    SEQUENCE = "sequence"
    """Ranks work on slices of the same sequences."""
    TENSOR = "tensor"
    """Ranks hold parts of the same layers, and work on the same tokens."""
    EXPERT = "expert"
    """Ranks hold different experts, and different tokens. It is no axis of its own, but cuts DATA x SEQUENCE anew."""


@dataclass(frozen=True)
class ParallelDims:
    """Plain arithmetic. ZeRO shards each value over those ranks of a pipeline stage that hold it."""

    world_size: int
    pipeline: int = 1
    sequence: int = 1
    tensor: int = 1
    expert: int = 1

    @classmethod
    def of(cls, config: Config, world_size: int) -> "ParallelDims":
        sizes = config.pipeline.size, config.sequence_parallel_size, config.tensor_parallel.size
        return cls(world_size, *sizes, config.expert_parallel.size)

    @property
    def data(self) -> int:
        return self.world_size // (self.pipeline * self.sequence * self.tensor)

    def stage(self, rank: int) -> range:
        """The ranks that hold the same layers as this one."""
        size = self.world_size // self.pipeline
        return range(rank // size * size, (rank // size + 1) * size)

    def size(self, dim: Dim) -> int:
        return self._size_and_stride(dim)[0]

    def coordinate(self, dim: Dim, rank: int) -> int:
        size, stride = self._size_and_stride(dim)
        return rank // stride % size

    def group(self, dim: Dim, rank: int) -> tuple[int, ...]:
        """The ranks that differ from this one only along `dim`."""
        size, stride = self._size_and_stride(dim)
        first = rank - self.coordinate(dim, rank) * stride
        return tuple(range(first, first + size * stride, stride))

    def groups(self, dim: Dim, among: range) -> list[tuple[int, ...]]:
        """All such groups of a stage, or of the job."""
        return [self.group(dim, rank) for rank in among if self.coordinate(dim, rank) == 0]

    def holders(self, dim: Dim, among: range) -> tuple[tuple[int, ...], ...]:
        """For each place along `dim`, the ranks that are there."""
        return tuple(zip(*self.groups(dim, among), strict=True))

    def _size_and_stride(self, dim: Dim) -> tuple[int, int]:
        return {
            Dim.PIPELINE: (self.pipeline, self.world_size // self.pipeline),
            Dim.DATA: (self.data, self.sequence * self.tensor),
            Dim.SEQUENCE: (self.sequence, self.tensor),
            Dim.TENSOR: (self.tensor, 1),
            Dim.EXPERT: (self.expert, self.tensor),
        }[dim]
