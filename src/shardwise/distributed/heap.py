"""Give freed memory back to the system."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_pages() -> None:
    """glibc keeps the holes that full parameters leave between shards, and they add up to the whole model again.

    This changes no setting of the allocator.
    """
    if _trim:
        _trim(0)
