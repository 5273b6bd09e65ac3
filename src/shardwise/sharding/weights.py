"""One rank's share of a flat buffer of weights."""

import torch

from shardwise.comm.transport import Transfer, Transport
from shardwise.precision.rounding import adopt_edits
from shardwise.sharding.layout import FlatLayout, Placement


class FlatWeights:
    """`shard` is what gathers are served from, and `master` is what the optimizer updates.

    Where weights are resident, `shard` is the whole buffer and the model views it. `master` is part of `shard`
    whenever their dtypes agree.
    """

    def __init__(
        self,
        layout: FlatLayout,
        placement: Placement,
        dtype: torch.dtype,
        master_dtype: torch.dtype,
        home: torch.device,
    ) -> None:
        self.dtype = dtype
        self._layout = layout
        # A gather copies the shard in any case, so it can round straight from the masters.
        rounds_on_gather = placement.transient and placement.spread == 1
        self.shard = torch.zeros(len(layout.weights), dtype=master_dtype if rounds_on_gather else dtype, device=home)
        owned = self.shard[layout.state.within(layout.weights)]
        self.rounded = None if self.shard.dtype == master_dtype else owned
        """The part of `shard` that mirrors `master` in a narrower dtype, if there is one."""
        self.master = owned if self.rounded is None else torch.zeros_like(owned, dtype=master_dtype)

    def write(self, index: int, value: torch.Tensor) -> None:
        """Take this rank's part of one parameter's full value. Masters get it before any rounding."""
        slot, flat = self._layout.slots[index], value.reshape(-1)
        self.shard[slot.within(self._layout.weights)].copy_(flat[self._layout.weights.within(slot)])
        if self.rounded is not None:
            self.master[slot.within(self._layout.state)].copy_(flat[self._layout.state.within(slot)])

    def gather(self, full: torch.Tensor, transport: Transport | None) -> Transfer:
        full[self._layout.weights.within(self._layout.whole)].copy_(self.shard)
        if transport:
            yield from transport.gather(full)

    def free(self) -> None:
        self.shard = self.master = self.shard.new_empty(0)
        self.rounded = None

    def adopt_edits(self, full: torch.Tensor) -> None:
        """Keep what the user wrote to the full weights. Masters that were not written to keep their precision."""
        edited = full[self._layout.weights.within(self._layout.whole)].to(self.shard.device)
        if full is not self.shard:
            adopt_edits(self.shard, edited)
        if self.rounded is not None:
            adopt_edits(self.master, self.rounded)
