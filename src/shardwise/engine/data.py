"""The data loader that `initialize` builds from `training_data`."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from shardwise.errors import ConfigError


class EpochLoader(DataLoader[Any]):
    """Gives each rank its share, shuffled anew for every pass. Shares are padded to one length by repeating a few."""

    sampler: DistributedSampler[Any]

    def __init__(
        self, dataset: Dataset[Any], batch_size: int, collate_fn: Callable[..., Any] | None, *, drop_last: bool
    ) -> None:
        if isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__getitem__"):
            raise ConfigError(f"training_data must be indexable; for a {type(dataset).__name__}, use your own loader")
        sampler = DistributedSampler[Any](dataset, drop_last=drop_last)
        super().__init__(dataset, batch_size, sampler=sampler, collate_fn=collate_fn, drop_last=drop_last)

    def __iter__(self) -> Any:
        yield from super().__iter__()
        self.sampler.set_epoch(self.sampler.epoch + 1)
