"""One rank's share of a flat buffer of weights."""

import torch

from shardwise.distributed.streams import Streams, Transfer
from shardwise.distributed.transports import Transport
from shardwise.offload import disk
from shardwise.offload.disk import evict
from shardwise.precision.rounding import adopt_edits
from shardwise.sharding.layout import FlatLayout
from shardwise.sharding.spec import Storage
from shardwise.sharding.tensors.checksums import fingerprint


class FlatWeights:
    """`shard` is what gathers are served from, and `master` is what the optimizer updates.

    Where weights are resident, `shard` is the whole buffer and the model views it. `master` is part of `shard`
    whenever their dtypes and devices agree. Where a GPU copies from `shard`, the host may write to it only after a
    barrier, or after it has waited for the gathered weights.
    """

    def __init__(
        self, layout: FlatLayout, storage: Storage, earlier: torch.Tensor | None = None, streams: Streams | None = None
    ) -> None:
        """`earlier` is the shard from when the buffer was frozen."""
        self._layout = layout
        placement, dtypes = storage.placement, storage.dtypes
        self._streams = streams or Streams(storage.weight_store.device)
        self.is_offloaded = storage.weight_store.device != self._streams.device
        """`shard` lies on the host, and the model computes on a GPU."""
        # A gather copies the shard in any case, so it can round straight from the masters. For a GPU the host would
        # have to do that, at every gather, which is worth it only where the script's optimizer needs the masters.
        same_store = storage.weight_store == storage.state_store
        rounds_on_gather = placement.reshards and placement.optimizer_shards == 1 and same_store
        rounds_on_gather &= not self.is_offloaded or dtypes.visible == dtypes.master
        dtype = dtypes.master if rounds_on_gather else dtypes.compute
        if earlier is not None and earlier.dtype == dtype:
            self.shard = earlier
        else:
            store = storage.weight_store
            self.shard = (store.zeros_for_copies if dtype == dtypes.compute else store.zeros)(
                len(layout.weights), dtype
            )
        self.is_on_disk = disk.is_on_disk(self.shard)
        owned = self.shard[layout.state.within(layout.weights)]
        alike = dtype == dtypes.master and self.shard.device == storage.state_store.device
        self.low_precision = None if alike else owned
        """The part of `shard` that mirrors `master`, in a narrower dtype or on another device, if there is one."""
        self.master = owned if alike else storage.state_store.zeros(len(layout.state), dtypes.master)
        self._as_updated: torch.Tensor | None = None
        if earlier is not None:
            evict(self.shard.copy_(earlier), self.master.copy_(owned))
            self._streams.note_weights_changed()

    @property
    def mirror_is_remote(self) -> bool:
        """The update on the host then only writes to `low_precision`, and edits must have been adopted before."""
        return self.low_precision is not None and self.low_precision.device != self.master.device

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
        self._streams.note_weights_changed()
        evict(self.shard, self.master)

    def gather(self, full: torch.Tensor, transport: Transport | None) -> Transfer:
        self._streams.copy(full[self._layout.weights.within(self._layout.whole)], self.shard)
        self._streams.hold(self.shard)  # a frozen buffer gets a new one when it is first trained
        if self.is_on_disk:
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
        self._streams.note_weights_changed()
        evict(self.shard)

    def adopt_edits_into_masters(self) -> None:
        """An update does this by itself, unless the mirror is remote."""
        if self.low_precision is None:
            return
        if self._as_updated is None or not torch.equal(fingerprint(self.low_precision), self._as_updated):
            adopt_edits(self.master, self.low_precision)
            evict(self.shard, self.master)

    def note_updated(self) -> None:
        """Remember what a remote mirror holds, so that it need not be downloaded to look for edits."""
        if self.low_precision is not None and self.mirror_is_remote:
            self._as_updated = fingerprint(self.low_precision)
