"""One rank's share of a flat buffer of weights."""

import torch

from shardwise.distributed.transports import Transfer, Transport
from shardwise.offload.disk import evict
from shardwise.precision.rounding import adopt_edits
from shardwise.sharding.layout import FlatLayout, Placement
from shardwise.sharding.storage import Storage


class FlatWeights:
    """`shard` is what gathers are served from, and `master` is what the optimizer updates.

    Where weights are resident, `shard` is the whole buffer and the model views it. `master` is part of `shard`
    whenever their dtypes and devices agree.
    """

    def __init__(self, layout: FlatLayout, placement: Placement, storage: Storage) -> None:
        self._layout = layout
        # A gather copies the shard in any case, so it can round straight from the masters.
        on_all_ranks = storage.weight_store == storage.state_store
        rounds_on_gather = placement.reshards and placement.spread == 1 and on_all_ranks
        self.shard = storage.weight_store.zeros(
            len(layout.weights), storage.master if rounds_on_gather else storage.compute
        )
        owned = self.shard[layout.state.within(layout.weights)]
        alike = self.shard.dtype == storage.master and self.shard.device == storage.state_store.device
        self.low_precision = None if alike else owned
        """The part of `shard` that mirrors `master`, in a narrower dtype or on another device, if there is one."""
        self.master = owned if alike else storage.state_store.zeros(len(layout.state), storage.master)

    def write(self, index: int, value: torch.Tensor) -> None:
        """Take this rank's part of one parameter's full value. Masters get it before any rounding."""
        slot, flat = self._layout.slots[index], value.reshape(-1)
        self.shard[slot.within(self._layout.weights)].copy_(flat[self._layout.weights.within(slot)])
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

    def adopt_edits(self, full: torch.Tensor) -> None:
        """Keep what the user wrote to the full weights. Masters that were not written to keep their precision."""
        edited = full[self._layout.weights.within(self._layout.whole)]
        if full is not self.shard:
            adopt_edits(self.shard, edited)
        if self.low_precision is not None:
            adopt_edits(self.master, self.low_precision)
        evict(self.shard, self.master)
