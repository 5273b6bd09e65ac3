"""The gradients of one flat buffer, on their way from backward to the rank that owns them."""

import torch

from shardwise.comm.groups import Groups
from shardwise.comm.transport import Transfer, own_range
from shardwise.sharding.layout import FlatLayout, Placement


class FlatGradients:
    """Every operation adds. A gradient that arrives after its buffer was reduced goes out with a later reduction.

    The padding between parameters is never initialised, so read gradients by parameter.
    """

    def __init__(
        self, layout: FlatLayout, placement: Placement, dtype: torch.dtype, wire_dtype: torch.dtype, groups: Groups
    ) -> None:
        self._layout = layout
        self._dtype = dtype
        self._wire_dtype = wire_dtype
        self._pool = groups.pool
        self._device = groups.device
        transports = [groups.transport("reduce", placement.teams(axis)) for axis in ("weight_shards", "spread")]
        self._scatter_over = [transport for transport in transports if transport]
        self._replicas = groups.transport("reduce", placement.teams("replicas"))
        self._local: torch.Tensor | None = None
        self._in_local: set[int] = set()
        self.reduced: torch.Tensor | None = None
        """This rank's range, averaged over the ranks that have been heard from."""
        self.used: set[int] = set()
        """The parameters that received a gradient on this rank. No gradient is not the same as a zero one."""
        self.replicas_differ = False

    @property
    def has_local(self) -> bool:
        return self._local is not None

    def add(self, index: int, gradient: torch.Tensor, factor: float) -> None:
        if self._local is None:
            self._local = self._take(len(self._layout.whole), self._dtype)
        target = self._local[self._layout.slots[index].within(self._layout.whole)].view(gradient.shape)
        if index in self._in_local:
            target.add_(gradient, alpha=factor)
        else:
            target.copy_(gradient)
            if factor != 1:
                target.mul_(factor)
        self._in_local.add(index)
        self.used.add(index)

    def scatter(self) -> Transfer:
        """Send off what this rank has so far, which may be nothing but zeros."""
        buffer = self._take(len(self._layout.whole), self._dtype) if self._local is None else self._local
        for index, slot in enumerate(self._layout.slots):
            if index not in self._in_local:
                buffer[slot.within(self._layout.whole)].zero_()
        self._local, self._in_local = None, set()
        self.replicas_differ = self._replicas is not None
        for transport in self._scatter_over:
            buffer = self._converted(buffer, self._wire_dtype)
            mean = self._take(buffer.numel() // transport.size, self._dtype)
            yield from transport.reduce_scatter(buffer, mean)
            self._pool.give_back(buffer)
            buffer = mean
        if self.reduced is None:
            self.reduced = buffer
        else:
            self.reduced += buffer
            self._pool.give_back(buffer)

    def average_replicas(self) -> Transfer:
        """Safe to repeat: the part that is already the same on all replicas is its own mean."""
        self.replicas_differ = False
        return self._average_replicas()

    def _average_replicas(self) -> Transfer:
        assert self._replicas and self.reduced is not None
        buffer, self.reduced = self._converted(self.reduced, self._wire_dtype), None
        mean = self._take(buffer.numel() // self._replicas.size, buffer.dtype)
        yield from self._replicas.reduce_scatter(buffer, mean)
        own_range(buffer, self._replicas).copy_(mean)
        self._pool.give_back(mean)
        yield from self._replicas.gather(buffer)
        self.reduced = self._converted(buffer, self._dtype)

    def mark_used(self, index: int) -> None:
        """Make room for a gradient that the caller will write to `reduced` itself."""
        if self.reduced is None:
            self.reduced = self._take(len(self._layout.state), self._dtype).zero_()
        self.used.add(index)

    def clear(self) -> None:
        for buffer in (self._local, self.reduced):
            if buffer is not None:
                self._pool.give_back(buffer)
        self._local = self.reduced = None
        self._in_local, self.used = set(), set()
        self.replicas_differ = False

    def _take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return self._pool.take(numel, dtype, self._device)

    def _converted(self, buffer: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if buffer.dtype == dtype:
            return buffer
        converted = self._take(buffer.numel(), dtype).copy_(buffer)
        self._pool.give_back(buffer)
        return converted
