"""The host's cores, for an update that runs there while the GPU waits."""

import contextlib
import functools
import os
from collections.abc import Iterator

import psutil
import torch


@functools.cache
def own_cores() -> int:
    """This rank's share of the machine's, or those that it is bound to if they are fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(allowed, (psutil.cpu_count(logical=False) or allowed) // ranks))


@contextlib.contextmanager
def using_own_cores() -> Iterator[None]:
    """torchrun leaves each rank one thread, which suits a rank only while its GPU does the work."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, own_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
