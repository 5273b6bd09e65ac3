"""The streams of a rank's GPU, besides the one that it computes on.

All memory that they work on is allocated on the compute stream, and is kept until that stream has waited for them.
`record_stream` would do too, but a host that runs ahead would then hold a whole pass's buffers at once.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

Transfer = Generator[None, None, None]
"""It starts messages or copies, yields while they travel, and finishes when it is resumed."""

_PIECE_BYTES = 1 << 24
_STAGING_BYTES = 1 << 28


def finish(transfer: Transfer) -> None:
    for _ in transfer:
        pass


@dataclass
class _Staged:
    block: torch.Tensor
    copied: Any
    """An event."""
    target: torch.Tensor | None = None
    """Where the host has yet to put what was downloaded."""


class Streams:
    """Made on first use. On a CPU they are torch's stand-ins, which run everything at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self._compute: Any = None
        """While a transfer is being queued: the stream that was current."""
        self._held: list[torch.Tensor] = []
        self._has_downloaded = False
        self._weights_changed: Any = None
        self._staged: deque[_Staged] = deque()
        self._staged_bytes = 0
        self._in_copies: dict[int, torch.Tensor] = {}
        """Pinned tensors that queued copies may still use, by address."""

    @functools.cached_property
    def _module(self) -> Any:
        return torch.get_device_module(self.device)

    @functools.cached_property
    def _communication(self) -> Any:
        """Gathers the next unit, and reduces the last, while this one computes.

        It is one stream for both, since two NCCL communicators may not work at once.
        """
        return self._module.Stream(self.device, priority=-1)

    @functools.cached_property
    def _upload(self) -> Any:
        """Brings offloaded weights while the unit before them is gathered, and new ones while the host updates more."""
        return self._module.Stream()

    @functools.cached_property
    def _download(self) -> Any:
        """Takes gradients to the host while the next ones are reduced."""
        return self._module.Stream()

    @functools.cached_property
    def _aside(self) -> Any:
        """Serves a rank that reads alone, while the compute stream may be held up."""
        return self._module.Stream(self.device)

    # Communication

    def overlapped(self, transfer: Transfer) -> Transfer:
        """The same transfer, beside the computation. On a GPU its first step queues all of it."""
        return self._queued(transfer) if self.on_gpu else transfer

    def _queued(self, transfer: Transfer) -> Transfer:
        self._compute, self._has_downloaded = self._current(), False
        held = self._held = []
        self._communication.wait_stream(self._compute)
        try:
            with self._module.stream(self._communication):
                finish(transfer)
        finally:
            self._compute, self._held = None, []
        ends = [stream.record_event() for stream in [self._communication] + [self._download] * self._has_downloaded]
        try:
            yield
        finally:  # also if it is dropped
            for end in ends:
                self._current().wait_event(end)
            held.clear()

    def allocating(self) -> AbstractContextManager[object]:
        """Around the allocation of what may outlive the transfer that is being queued."""
        return self._module.stream(self._compute) if self._compute else contextlib.nullcontext()

    def hold(self, tensor: torch.Tensor) -> None:
        """Keep it until the transfer that is being queued, if any, has ended."""
        if self._compute:
            self._held.append(tensor)

    def before_collective(self) -> None:
        """Order a collective on the current stream after those that are queued."""
        if self.on_gpu and not self._compute:
            self._current().wait_stream(self._communication)

    # Copies that the computation needs

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """`target.copy_(source)` for flat tensors, on a stream of its own if one of them is on the host.

        The host must call `host_waits_for_copies` before it reads a target, or writes to a source. After a download
        outside `overlapped`, it must do so before anything else runs on the GPU.
        """
        if not self.on_gpu or target.device == source.device:
            return target.copy_(source)
        if target.is_cuda:
            self.uploads_wait_for_compute()
            self._copy_to_device(target, source)
            self.compute_waits_for_uploads()
        else:
            self.downloads_wait_for_compute()
            self._copy_to_host(target, source)
            self._has_downloaded = True
        return target

    def host_waits_for_copies(self) -> None:
        """It costs nothing if there have been none since the last call."""
        while self._staged:
            self._retire()
        if self._in_copies:
            self._upload.synchronize()
            self._download.synchronize()
            self._in_copies.clear()

    def _copy_to_device(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self._is_direct(source, target):
            self.upload(source, target)
            return
        storage = source.untyped_storage()
        while any(each.target is not None and each.target.untyped_storage() is storage for each in self._staged):
            self._retire()
        size = _PIECE_BYTES // target.itemsize
        for part, values in zip(target.split(size), source.split(size), strict=True):
            self.upload_staged(self.stage(len(part), part.dtype).copy_(values), part)

    def _copy_to_host(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with self._module.stream(self._download):
            if self._is_direct(target, source):
                target.copy_(source, non_blocking=True)
                return
            size = _PIECE_BYTES // source.itemsize
            for part, values in zip(target.split(size), source.split(size), strict=True):
                block = self.stage(len(part), values.dtype).copy_(values, non_blocking=True)
                self._keep_staged(_Staged(block, self._download.record_event(), part))

    def _is_direct(self, on_host: torch.Tensor, on_device: torch.Tensor) -> bool:
        if direct := on_host.dtype == on_device.dtype and on_host.is_pinned():
            self._in_copies[on_host.data_ptr()] = on_host.detach()  # the tensor may be pointed elsewhere
        return direct

    # Reads on another thread

    def note_weights_changed(self) -> None:
        if self.on_gpu:
            self._weights_changed = self._current().record_event()

    def read_aside(self, weights: torch.Tensor) -> torch.Tensor:
        """A shard on the host, as of the last change. The script may since have queued a collective that waits for us.

        So this launches no kernel and pins nothing, since either can wait for the whole device.
        """
        if weights.is_cpu:
            return weights
        with self._module.stream(self._aside):
            self._aside.wait_event(self._weights_changed)
            return weights.cpu()

    # Staging, for host memory that is not pinned

    def stage(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """A pinned block for one copy. The host waits here if too many are queued."""
        while self._staged_bytes >= _STAGING_BYTES:
            self._retire()
        # torch caches pinned blocks, and reuses one only when the copies that involve it have ended.
        return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=self.on_gpu)

    def upload_staged(self, block: torch.Tensor, tensor: torch.Tensor) -> None:
        self.upload(block, tensor)
        self._keep_staged(_Staged(block, self._upload.record_event()))

    def _keep_staged(self, staged: _Staged) -> None:
        self._staged.append(staged)
        self._staged_bytes += staged.block.nbytes

    def _retire(self) -> None:
        oldest = self._staged.popleft()
        self._staged_bytes -= oldest.block.nbytes
        oldest.copied.synchronize()
        if oldest.target is not None:
            oldest.target.copy_(oldest.block)

    # Copies that the caller orders

    def download(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Start a copy to the host. Returns it, and the event after which it is valid."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        arrived = self._module.Event()
        with self._module.stream(self._download):
            copy.copy_(tensor, non_blocking=True)
            arrived.record()
        return copy, arrived

    def upload(self, copy: torch.Tensor, tensor: torch.Tensor) -> None:
        with self._module.stream(self._upload):
            tensor.copy_(copy, non_blocking=True)

    def downloads_wait_for_compute(self) -> None:
        self._download.wait_stream(self._current())

    def uploads_wait_for_compute(self) -> None:
        self._upload.wait_stream(self._compute or self._current())

    def compute_waits_for_uploads(self) -> None:
        self._current().wait_stream(self._upload)

    def _current(self) -> Any:
        return self._module.current_stream(self.device)
