"""The gradients of one flat buffer, on their way from backward to the rank that owns them."""

from typing import cast

import torch

from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.mesh import Axis
from shardwise.distributed.shared_memory import SharedMemoryTransport
from shardwise.distributed.streams import Transfer
from shardwise.distributed.transports import own_range
from shardwise.offload.disk import evict
from shardwise.offload.stores import Store
from shardwise.sharding.layout import FlatLayout
from shardwise.sharding.row_gradients import RowGradients
from shardwise.sharding.spec import Storage


class FlatGradients:
    """Every operation adds. A gradient that arrives after its buffer was reduced goes out with a later reduction.

    The padding between parameters is never initialised, so read gradients by parameter.
    """

    def __init__(
        self, layout: FlatLayout, storage: Storage, groups: ProcessGroups, rows: RowGradients | None, *, trainable: bool
    ) -> None:
        self.rows = rows
        """For a buffer that is one large table, on a CPU."""
        self._layout = layout
        self._places = [slot.within(layout.whole) for slot in layout.slots]
        self._dtypes = storage.dtypes
        offloaded = trainable and storage.state_store != Store(groups.device)
        size, dtype = len(layout.state), self._dtypes.gradient
        self._host_buffer = storage.state_store.zeros_for_copies(size, dtype) if offloaded else None
        """Where `reduced` rests under offload."""
        self._pool = groups.pool
        self._streams = groups.streams
        self._device = groups.device
        *scatter_over, self._replicas = (
            groups.transport("reduce", storage.placement.groups(axis))
            for axis in (Axis.SHARD, Axis.OPTIMIZER_SHARD, Axis.REPLICATE)
        )
        self._scatter_over = [transport for transport in scatter_over if transport]
        self._local: torch.Tensor | None = None
        self._in_local: set[int] = set()
        self._dropped: set[int] = set()
        self._borrowed: dict[int, torch.Tensor] = {}
        """The framework's own tensors, which are only read. They are copied into `_local` only if they must be."""
        self.reduced: torch.Tensor | None = None
        """This rank's range, averaged over the ranks that have been heard from."""
        self.used: set[int] = set()
        """The parameters that have a gradient. No gradient is not the same as a zero one."""
        self.replicas_differ = False

    @property
    def has_local(self) -> bool:
        return self._local is not None or bool(self._borrowed)

    @property
    def await_reduction(self) -> bool:
        return self.has_local or bool(self.rows) or self.replicas_differ or (bool(self.used) and self.reduced is None)

    def wait_for_host_buffer(self) -> None:
        if self._host_buffer is not None:
            self._streams.host_waits_for_copies()

    def add(self, index: int, gradient: torch.Tensor, factor: float) -> None:
        if gradient.layout is not torch.strided:
            if gradient.is_sparse and self.rows is not None:
                self.rows.add(gradient, factor)
                self.used.add(index)
                if self.has_local or not self.rows.are_few:
                    self._make_rows_dense()
                return
            gradient = gradient.to_dense()
        if self._local is None and index not in self._borrowed and factor == 1 and self._can_be_sent_as_it_is(gradient):
            self._borrowed[index] = gradient.view(-1)
        else:
            target = self._place_for(index, gradient)
            if index in self._in_local:
                target.add_(gradient, alpha=factor)
            elif factor != 1 and gradient.dtype == target.dtype:
                torch.mul(gradient, factor, out=target)
            else:
                target.copy_(gradient)
                if factor != 1:
                    target.mul_(factor)
        self._in_local.add(index)
        self.used.add(index)

    def scatter(self) -> Transfer:
        """Send off what this rank has so far, which may be nothing but zeros."""
        self._make_rows_dense()
        runs = [(self._places[index].start, values) for index, values in self._borrowed.items()]
        if is_borrowed := len(runs) == len(self._places):
            buffer = runs[0][1]
        else:
            buffer = self._writable_local()
            for index, place in enumerate(self._places):
                if index not in self._in_local:
                    buffer[place].zero_()
        self._streams.hold(buffer)
        self._local, self._in_local, self._borrowed = None, set(), {}
        self.replicas_differ = self._replicas is not None
        length = len(self._layout.whole)
        for transport in self._scatter_over:
            buffer = self._converted(buffer, self._dtypes.reduce)
            mean = self._take(length // transport.size, self._dtypes.gradient)
            if len(buffer) == length:
                yield from transport.reduce_scatter(buffer, mean)
            else:
                yield from cast(SharedMemoryTransport, transport).reduce_runs(runs, mean)
            if not is_borrowed:
                self._pool.give_back(buffer)
            buffer, length, is_borrowed, runs = mean, len(mean), False, []
        self._accumulate(buffer)

    def average_rows(self, capacity: int) -> None:
        """Over all ranks, replicas too. Collective."""
        assert self.rows is not None
        buffer = self._take(len(self._layout.state), self._dtypes.gradient).zero_()
        self.rows.average_into(buffer, self._layout.state, capacity, self._dtypes.reduce)
        self._accumulate(buffer)

    def _make_rows_dense(self) -> None:
        if self.rows:
            dense = self._writable_local()[self._places[0]]
            self.rows.move_into(dense if self._in_local else dense.zero_())
            self._in_local.add(0)

    def average_replicas(self) -> Transfer:
        """Safe to repeat: the part that is already the same on all replicas is its own mean."""
        self.replicas_differ = False
        return self._average_replicas()

    def _average_replicas(self) -> Transfer:
        assert self._replicas and self.reduced is not None
        self._zero_dropped()
        buffer, self.reduced = self._converted(self.reduced, self._dtypes.reduce), None
        mean = self._take(buffer.numel() // self._replicas.size, buffer.dtype)
        yield from self._replicas.reduce_scatter(buffer, mean)
        own_range(buffer, self._replicas).copy_(mean)
        self._pool.give_back(mean)
        yield from self._replicas.gather(buffer)
        self._accumulate(buffer)

    def add_reduced(self, index: int, part: torch.Tensor) -> None:
        """Add this rank's part of a gradient that is the mean already."""
        self._zero_dropped()
        if self.reduced is None:
            self._accumulate(self._take(len(self._layout.state), self._dtypes.gradient).zero_())
        assert self.reduced is not None
        self.wait_for_host_buffer()
        evict(self.reduced[self._layout.slots[index].within(self._layout.state)].add_(part.to(self.reduced.device)))
        self.used.add(index)

    def drop(self, index: int) -> None:
        """Forget one parameter's gradient."""
        self.used.discard(index)
        self._in_local.discard(index)
        self._borrowed.pop(index, None)
        self._dropped.add(index)
        if not self.used:
            self.clear()

    def _zero_dropped(self) -> None:
        """Put off until now, since the others' gradients are usually dropped next."""
        while self._dropped:
            place = self._layout.slots[self._dropped.pop()].within(self._layout.state)
            if self.reduced is not None:
                self.wait_for_host_buffer()
                self.reduced[place].zero_()

    def clear(self) -> None:
        for buffer in (self._local, self.reduced):
            if buffer is not None:
                self._give_back(buffer)
        self._local = self.reduced = None
        if self.rows:
            self.rows.clear()
        self._in_local, self._dropped, self.used, self._borrowed = set(), set(), set(), {}
        self.replicas_differ = False

    def _can_be_sent_as_it_is(self, gradient: torch.Tensor) -> bool:
        """It fills the buffer, or shared memory takes each parameter's from where it is."""
        if not self._scatter_over or not gradient.dtype == self._dtypes.accumulate == self._dtypes.reduce:
            return False
        size = len(self._layout.whole) * gradient.itemsize
        return gradient.is_contiguous() and (gradient.nbytes == size or self._scatter_over[0].ends_at_once(size))

    def _place_for(self, index: int, gradient: torch.Tensor) -> torch.Tensor:
        local, place = self._writable_local(), self._places[index]
        if gradient.is_contiguous() and gradient.numel() == place.stop - place.start:  # one operation, and not two
            return local.as_strided(gradient.shape, gradient.stride(), int(local.storage_offset()) + place.start)
        return local[place].view(gradient.shape)

    def _writable_local(self) -> torch.Tensor:
        if self._local is None:
            self._local = self._take(len(self._layout.whole), self._dtypes.accumulate)
        while self._borrowed:
            index, values = self._borrowed.popitem()
            self._local[self._places[index]].copy_(values)
        return self._local

    def _take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return self._pool.take(numel, dtype, self._device)

    def _give_back(self, buffer: torch.Tensor) -> None:
        if buffer is self._host_buffer:
            evict(buffer)
        else:
            self._pool.give_back(buffer)

    def _accumulate(self, buffer: torch.Tensor) -> None:
        self._zero_dropped()
        buffer = self._converted(buffer, self._dtypes.gradient)
        if self.reduced is not None:
            earlier = (
                self.reduced if self.reduced.device == self._device else self._converted(self.reduced, buffer.dtype)
            )
            buffer += earlier
            self._give_back(earlier)
        self.reduced = buffer
        if self._host_buffer is not None:
            # From a GPU this copy is only queued. `wait_for_host_buffer` comes before the host reads it.
            self.reduced = self._streams.copy(self._host_buffer, buffer)
            evict(self._host_buffer)
            self._pool.give_back(buffer)

    def _converted(self, buffer: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """In a buffer from the pool."""
        if buffer.dtype == dtype and buffer is not self._host_buffer:
            return buffer
        converted = self._streams.copy(self._take(buffer.numel(), dtype), buffer)
        self._give_back(buffer)
        return converted
