"""The ranks that share sequences."""

from collections.abc import Sequence

import torch

from shardwise.distributed.coordinator import digest
from shardwise.errors import RankMismatchError
from shardwise.parallel.peers import PeerGroup, Trade, even_sizes, narrowed, ranges_of


class SequenceGroup(PeerGroup):
    """`size` ranks that work on the same batch, each on a slice of its sequences."""

    has_cut = False

    def cut(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """This rank's slice of a tensor that all members have. They all call it, and raise if theirs differ.

        Args:
            tensor: Tokens, positions, labels or the like, of whole sequences.
            dim: The dimension of the sequence. The size need not divide its length.
        """
        self.require_same("cut", [tensor])
        self.has_cut = True
        return narrowed(tensor, dim, ranges_of(even_sizes(tensor.shape[dim], self.size))[self.rank])

    def gather(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """Join the members' slices. All members call it. Each one's gradient flows back to all slices.

        Args:
            tensor: This rank's slice.
            dim: The dimension of the sequence.
        """
        if self.size == 1:
            return tensor
        return self.join("gather", [tensor], dim, self.lengths("gather", tensor, dim))[0]

    def join(self, label: str, slices: Sequence[torch.Tensor], dim: int, sizes: Sequence[int]) -> list[torch.Tensor]:
        """Like `gather`, for slices whose sizes are known."""
        return self.exchange(
            label, slices, [Trade(dim, [range(sizes[self.rank])] * self.size, dim, sizes)] * len(slices)
        )

    def lengths(self, label: str, tensor: torch.Tensor, dim: int) -> list[int]:
        """Those of the members' slices, which must be alike in all else."""
        rest = [size for place, size in enumerate(tensor.shape) if place != dim % tensor.ndim]
        table = self.share(label, [tensor.shape[dim], digest([rest, str(tensor.dtype)])])
        if len({kind for _, kind in table}) > 1:
            raise RankMismatchError(
                f"{self._sharing}, but their slices for {label} differ in more than "
                f"their lengths; this one is {list(tensor.shape)}, {tensor.dtype}"
            )
        return [int(length) for length, _ in table]
