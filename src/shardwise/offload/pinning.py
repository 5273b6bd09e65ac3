"""Pinned host memory in exact sizes. torch's allocator would round each up to a power of two."""

import mmap
import weakref
from typing import Any

import torch

from shardwise.errors import OffloadError

_PORTABLE = 1


def pinned_zeros(numel: int, dtype: torch.dtype) -> torch.Tensor:
    """Whoever queues a copy must keep the tensor until that has ended."""
    size = numel * dtype.itemsize
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with torch.inference_mode(False):
        tensor = torch.frombuffer(pages, dtype=dtype)
    runtime: Any = torch.cuda.cudart()
    if code := int(runtime.cudaHostRegister(tensor.data_ptr(), size, _PORTABLE)):
        raise OffloadError(
            f"cannot pin {size:,} more bytes of host memory (CUDA error {code}); set pin_memory to false"
        )
    weakref.finalize(tensor.untyped_storage(), _unpin, runtime, tensor.data_ptr(), pages).atexit = False
    return tensor


def _unpin(runtime: Any, address: int, _still_mapped: mmap.mmap) -> None:
    runtime.cudaHostUnregister(address)
