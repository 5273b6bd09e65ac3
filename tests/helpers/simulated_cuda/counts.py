"""What the simulated devices of this process have done. Tests and benchmarks clear and read these."""

from collections import Counter

launches = Counter()
"""By the stream's name and the operation."""
traffic = Counter()
"""Bytes by path: "device", "to device", "to host" or "network". The second part of a key is the stream's name."""
pageable = Counter()
"""Bytes that crossed from or to memory that is not pinned, by the line that copied them."""
syncs = Counter()
"""The host's waits for a device, by line."""
allocated = Counter()
peak = Counter()
"""Bytes by device."""


def clear():
    for table in (launches, traffic, pageable, syncs):
        table.clear()


def moved(path, stream=None):
    return sum(size for (kind, name), size in traffic.items() if kind == path and stream in (None, name))
