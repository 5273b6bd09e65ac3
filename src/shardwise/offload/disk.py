"""Tensors that are memory-mapped files. Linux only, and with no libaio.

The files have no names. They cannot clash with another job's, and the kernel frees them however the process ends.
"""

import ctypes
import mmap
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from shardwise.errors import ConfigError
from shardwise.offload.stores import Store

_MADV_POPULATE_READ = 22
_MS_SYNC = 4
# The kernel cuts each request down to the device's read-ahead size, which is at least this by default.
_READ_AHEAD_BYTES = 1 << 17


@dataclass(frozen=True)
class DiskStore(Store):
    folder: Path = Path()
    failures: list[str] = field(default_factory=list, compare=False)
    """Noted, not raised: one rank must not leave while the others are in a collective. Its data stays in memory."""

    def __post_init__(self) -> None:
        if sys.platform != "linux":
            raise ConfigError('offload to "nvme" needs Linux')

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if numel * dtype.itemsize >= mmap.PAGESIZE:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=self.folder) as file:
                    # Claim the blocks now. Running out of them under a mapping would be a SIGBUS.
                    os.posix_fallocate(file.fileno(), 0, numel * dtype.itemsize)
                    return torch.from_file(f"/proc/self/fd/{file.fileno()}", True, numel, dtype=dtype, device="cpu")
            except (OSError, RuntimeError) as error:
                reason = getattr(error, "strerror", None) or error
                self.failures.append(f"cannot put {numel * dtype.itemsize:,} more bytes in {self.folder}: {reason}")
        return super().zeros(numel, dtype)

    def take_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_on_disk(tensor) or tensor.nbytes < mmap.PAGESIZE or self.failures:
            return super().take_in(tensor)
        stored = self.zeros(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor)
        evict(stored)
        return stored


def evict(*tensors: torch.Tensor) -> None:
    """Those that are on disk stop taking up this process's memory."""
    for storage in (tensor.untyped_storage() for tensor in tensors if is_on_disk(tensor)):
        _call("madvise", storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)


def is_on_disk(tensor: torch.Tensor) -> bool:
    """Only for these is it safe to drop pages: those of ordinary memory would come back as zeros."""
    return (
        tensor.is_cpu and tensor.numel() > 0 and (tensor.untyped_storage().filename or "").startswith("/proc/self/fd/")
    )


def read_ahead(tensor: torch.Tensor) -> None:
    """Returns when the pages are in memory, or, on kernels before 5.14, when they have been asked for."""
    if _call("madvise", tensor.data_ptr(), tensor.nbytes, _MADV_POPULATE_READ):
        _call("madvise", tensor.data_ptr(), tensor.nbytes, mmap.MADV_WILLNEED)


def expect(tensor: torch.Tensor) -> None:
    """Have the kernel start reading it, if it is on disk."""
    if is_on_disk(tensor):
        for start in range(0, tensor.nbytes, _READ_AHEAD_BYTES):
            _call(
                "madvise", tensor.data_ptr() + start, min(_READ_AHEAD_BYTES, tensor.nbytes - start), mmap.MADV_WILLNEED
            )


def write_behind(tensor: torch.Tensor, *, changed: bool) -> str | None:
    """Let go of the pages, having written them. Returns what went wrong, if anything did."""
    if changed and (code := _call("msync", tensor.data_ptr(), tensor.nbytes, _MS_SYNC)):
        return f"cannot write offloaded state: {os.strerror(code)}"
    _call("madvise", tensor.data_ptr(), tensor.nbytes, mmap.MADV_DONTNEED)
    return None


_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def _call(function: str, address: int, length: int, option: int) -> int:
    """On the whole pages around a range. Returns errno, or 0. Other threads run meanwhile."""
    slack = address % mmap.PAGESIZE
    failed = getattr(_libc, function)(ctypes.c_void_p(address - slack), ctypes.c_size_t(length + slack), option)
    return ctypes.get_errno() if failed else 0
