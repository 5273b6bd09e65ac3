"""The data loader that `initialize` builds from `training_data`."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from shardwise.errors import ConfigError


class _ResumableSampler(DistributedSampler[int]):
    """The order of an epoch does not depend on the number of ranks, so any number can take up the rest of it."""

    skipped = 0

    def share(self) -> int:
        """How many samples each rank gets in this pass."""
        rest = max(len(self.dataset) - self.skipped, 0)  # type: ignore[arg-type]
        return (math.floor if self.drop_last else math.ceil)(rest / self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(len(self.dataset), generator=generator).tolist()  # type: ignore[arg-type]
        stop = self.skipped + self.share() * self.num_replicas
        return itertools.islice(itertools.cycle(order), self.skipped + self.rank, stop, self.num_replicas)


def repeated(loader: Iterable[Any]) -> Iterator[Any]:
    """Its batches, epoch after epoch, unless it has none."""
    empty_passes = 0
    while empty_passes < 2:  # a pass that is resumed at its end is empty too
        empty_passes += 1
        for batch in loader:
            empty_passes = 0
            yield batch


class EpochLoader(DataLoader[Any]):
    """Gives each rank its share, shuffled anew for every pass. Shares are padded to one length by repeating a few."""

    sampler: _ResumableSampler
    batch_size: int
    generator: torch.Generator

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        collate_fn: Callable[..., Any] | None,
        ranks: Sequence[int],
        *,
        drop_last: bool,
        sharing: int = 1,
    ) -> None:
        """Each run of `sharing` ranks gets the same batches."""
        if isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__getitem__"):
            raise ConfigError(f"training_data must be indexable; for a {type(dataset).__name__}, use your own loader")
        place = ranks.index(dist.get_rank())
        sampler = _ResumableSampler(dataset, len(ranks) // sharing, place // sharing, drop_last=drop_last)
        # Without a generator of its own, a pass draws from the global one, and a resumed pass would draw again.
        super().__init__(
            dataset,
            batch_size,
            sampler=sampler,
            collate_fn=collate_fn,
            drop_last=drop_last,
            generator=torch.Generator(),
        )
        self._seen = 0
        self._resume_at: tuple[int, int] | None = None

    def __iter__(self) -> Any:
        while True:
            epoch, seen = self._resume_at or (self.sampler.epoch, 0)
            self._seen = self.sampler.skipped = seen if epoch == self.sampler.epoch else 0
            self._resume_at, epoch = None, self.sampler.epoch
            left = (math.floor if self.drop_last else math.ceil)(self.sampler.share() / self.batch_size)
            try:
                for batch in super().__iter__():
                    self._seen += self.batch_size * self.sampler.num_replicas
                    left -= 1
                    yield batch
                    if self._resume_at:  # a checkpoint was loaded inside the loop
                        break
                else:
                    return
            finally:  # also for a script that takes the last batch and asks for no more
                if not left and not self._resume_at:
                    self.sampler.set_epoch(epoch + 1 if self.sampler.epoch == epoch else self.sampler.epoch)
                    self._seen = self.sampler.skipped = 0

    def position(self) -> dict[str, int]:
        """`seen` counts the samples of this epoch that all ranks together have been given."""
        return {"size": len(self.dataset), "epoch": self.sampler.epoch, "seen": self._seen}  # type: ignore[arg-type]

    def seek(self, epoch: int, seen: int) -> None:
        """The next pass starts here, unless the script sets another epoch."""
        self.sampler.set_epoch(epoch)
        self._seen, self._resume_at = seen, (epoch, seen)
