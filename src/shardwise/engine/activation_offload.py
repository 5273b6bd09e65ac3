"""Keep what autograd saves in host memory between forward and backward, copying it while the device computes."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwise.distributed.streams import Streams
from shardwise.sharding.parameter import sharded_parameter
from shardwise.torch_internals import base_of, version_of

_SMALLEST = 1 << 12
"""Bytes. Below it, a copy costs more than the memory is worth."""
_DOWNLOADS_IN_FLIGHT = 2


@dataclass(eq=False)
class _OnHost:
    copy: torch.Tensor
    """With the dimensions in the order that they have in memory."""
    arrived: Any
    order: list[int]
    probe: torch.Tensor
    """Has the version counter of the original, and none of its memory."""
    version: int
    earlier: "weakref.ref[_OnHost] | None"
    """What backward is likely to want next."""


@dataclass
class _OnDevice:
    probe: torch.Tensor
    version: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_OnDevice":
        # Keeping an output itself would tie it to its own node in a cycle that is never collected.
        return cls(tensor if tensor.is_leaf else tensor.detach(), version_of(tensor))


class ActivationOffload:
    """Saved-tensor hooks for one device. Weights stay where they are."""

    def __init__(self, streams: Streams) -> None:
        self.takes_all = False
        """Otherwise tensors are offloaded only inside `taking`."""
        self.device = streams.device
        self._streams = streams
        self._latest: weakref.ref[_OnHost] | None = None
        # A tensor that is freed during its copy could be given out again, and written to.
        self._downloading: deque[tuple[torch.Tensor, _OnHost]] = deque()
        self._uploaded: dict[_OnHost, torch.Tensor] = {}

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._finish_downloads(leaving=0)

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        before, self.takes_all = self.takes_all, True
        try:
            yield
        finally:
            self.takes_all = before

    def _pack(self, tensor: torch.Tensor) -> _OnHost | _OnDevice:
        if not self.takes_all or not self._is_worth_moving(tensor):
            return _OnDevice.of(tensor)
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        if not (dense := tensor.detach().permute(order)).is_contiguous():  # expanded, or a part of something larger
            return _OnDevice.of(tensor)
        for source, entry in self._downloading:  # several operations in a row often save the same tensor
            if source.is_set_to(dense) and (entry.order, entry.version, source.dtype) == (
                order,
                version_of(tensor),
                dense.dtype,
            ):
                return entry
        self._streams.downloads_wait_for_compute()
        probe = tensor.detach()
        probe.data = tensor.new_empty(0)
        entry = _OnHost(*self._streams.download(dense), order, probe, version_of(tensor), self._latest)
        self._latest = weakref.ref(entry)
        self._downloading.append((dense, entry))
        self._finish_downloads(leaving=_DOWNLOADS_IN_FLIGHT)
        return entry

    def _is_worth_moving(self, tensor: torch.Tensor) -> bool:
        base = tensor if (viewed := base_of(tensor)) is None else viewed
        if isinstance(base, nn.Parameter) or sharded_parameter(base) or type(tensor) is not torch.Tensor:
            return False
        return tensor.device == self.device and tensor.layout == torch.strided and tensor.nbytes >= _SMALLEST

    def _finish_downloads(self, leaving: int) -> None:
        while len(self._downloading) > leaving:
            self._downloading[0][1].arrived.wait()  # the compute stream waits, not the host
            self._downloading.popleft()

    def _unpack(self, entry: _OnHost | _OnDevice) -> torch.Tensor:
        if version_of(entry.probe) != entry.version:  # autograd leaves this check out when hooks are in use
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor is at version {version_of(entry.probe)}; expected version {entry.version}"
            )
        if isinstance(entry, _OnDevice):
            return entry.probe
        self._finish_downloads(leaving=0)
        tensor = self._uploaded[entry] if entry in self._uploaded else self._upload(entry)
        self._streams.compute_waits_for_uploads()
        following = entry.earlier and entry.earlier()
        self._uploaded = {kept: value for kept, value in self._uploaded.items() if kept is following}
        if following and not self._uploaded:
            self._uploaded[following] = self._upload(following)
        return tensor.permute(sorted(range(tensor.ndim), key=entry.order.__getitem__))

    def _upload(self, entry: _OnHost) -> torch.Tensor:
        tensor = torch.empty_like(entry.copy, device=self.device)
        # Kernels that are still queued may use that memory. The compute stream has also waited for the download.
        self._streams.uploads_wait_for_compute()
        self._streams.upload(entry.copy, tensor)
        return tensor
