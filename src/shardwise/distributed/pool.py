"""Reuse of the large buffers that gathers and reductions need at every step."""

import torch

from shardwise.distributed.heap import release_freed_pages
from shardwise.distributed.streams import Streams
from shardwise.torch_internals import has_views


class BufferPool:
    """Keeps released CPU buffers, because fresh ones cost a page fault for every 4 KB.

    A buffer that something else still views is never reused: a weight that escaped its unit keeps its values.
    CUDA's own allocator already caches, so device buffers pass straight through.
    """

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._idle: dict[tuple[int, torch.dtype], list[torch.Tensor]] = {}
        self._idle_bytes = 0
        self._lent_bytes = 0
        self._peak_lent_bytes = 0

    def take(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """An uninitialised 1-D buffer."""
        if device.type == "cpu":
            self._lent_bytes += numel * dtype.itemsize
            self._peak_lent_bytes = max(self._peak_lent_bytes, self._lent_bytes)
            if idle := self._idle.get((numel, dtype)):
                self._idle_bytes -= numel * dtype.itemsize
                return idle.pop()
            if self._idle_bytes > self._peak_lent_bytes:
                # With units of all different sizes, the pool would otherwise grow to a copy of the model.
                self.clear()
        # Made under inference_mode, it could never be written again outside it.
        with torch.inference_mode(False), self._streams.allocating():
            self._streams.hold(buffer := torch.empty(numel, dtype=dtype, device=device))
        return buffer

    def give_back(self, buffer: torch.Tensor) -> None:
        if not buffer.is_cpu:
            self._streams.hold(buffer)
            return
        self._lent_bytes -= buffer.nbytes
        if not has_views(buffer):
            self._idle.setdefault((buffer.numel(), buffer.dtype), []).append(buffer)
            self._idle_bytes += buffer.nbytes

    def exchange(self, buffer: torch.Tensor, other: torch.Tensor) -> None:
        """Take a buffer back now, and another later in its place."""
        self.give_back(buffer)
        self._lent_bytes += other.nbytes * other.is_cpu

    def clear(self) -> None:
        self._idle.clear()
        release_freed_pages()
        self._idle_bytes = 0
