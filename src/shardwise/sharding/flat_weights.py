"""One rank's share of a flat buffer of weights."""

import torch

from shardwise.distributed.transports import Transfer, Transport
from shardwise.offload.disk import evict
from shardwise.precision.rounding import adopt_edits
from shardwise.sharding.layout import FlatLayout
from shardwise.sharding.spec import Storage


class FlatWeights:
    """`shard` is what gathers are served from, and `master` is what the optimizer updates.

    Where weights are resident, `shard` is the whole buffer and the model views it. `master` is part of `shard`
    whenever their dtypes and devices agree.
    """

    def __init__(self, layout: FlatLayout, storage: Storage, earlier: torch.Tensor | None = None) -> None:
        """`earlier` is the shard from when the buffer was frozen."""
        self._layout = layout
        placement, dtypes = storage.placement, storage.dtypes
        # A gather copies the shard in any case, so it can round straight from the masters.
        same_store = storage.weight_store == storage.state_store
        rounds_on_gather = placement.reshards and placement.optimizer_shards == 1 and same_store
        dtype = dtypes.master if rounds_on_gather else dtypes.compute
        if earlier is not None and earlier.dtype == dtype:
            self.shard = earlier
        else:
            self.shard = storage.weight_store.zeros(len(layout.weights), dtype)
        owned = self.shard[layout.state.within(layout.weights)]
        alike = dtype == dtypes.master and self.shard.device == storage.state_store.device
        self.low_precision = None if alike else owned
        """The part of `shard` that mirrors `master`, in a narrower dtype or on another device, if there is one."""
        self.master = owned if alike else storage.state_store.zeros(len(layout.state), dtypes.master)
        if earlier is not None:
            evict(self.shard.copy_(earlier), self.master.copy_(owned))

    def own(self, index: int) -> torch.Tensor:
        """One parameter's part of `shard`."""
        return self.shard[self._layout.slots[index].within(self._layout.weights)]

    def part_of(self, index: int, value: torch.Tensor) -> torch.Tensor:
        """The corresponding part of its full value."""
        return value.reshape(-1)[self._layout.weights.within(self._layout.slots[index])]

    def write(self, index: int, value: torch.Tensor) -> None:
        """Take this rank's part of one parameter's full value. Masters get it before any rounding."""
        slot, flat = self._layout.slots[index], value.reshape(-1)
        self.own(index).copy_(self.part_of(index, flat))
        if self.low_precision is not None:
            self.master[slot.within(self._layout.state)].copy_(flat[self._layout.state.within(slot)])
        evict(self.shard, self.master)

    def gather(self, full: torch.Tensor, transport: Transport | None) -> Transfer:
        full[self._layout.weights.within(self._layout.whole)].copy_(self.shard, non_blocking=True)
        evict(self.shard)
        if transport:
            yield from transport.gather(full)

    def free(self) -> None:
        self.shard = self.master = self.shard.new_empty(0)
        self.low_precision = None

    def adopt(self, index: int, edited: torch.Tensor) -> None:
        """Keep what was written to a copy of `own(index)`. Elements that were not keep their precision."""
        if (own := self.own(index)).data_ptr() != edited.data_ptr():
            adopt_edits(own, edited)
        evict(self.shard)

    def adopt_edits_into_masters(self) -> None:
        """An update does this by itself."""
        if self.low_precision is not None:
            adopt_edits(self.master, self.low_precision)
            evict(self.shard, self.master)
