"""Gathers and reductions through memory that the CPU ranks of one host share."""

import contextlib
import ctypes
import hashlib
import mmap
import os
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardwise.distributed.streams import Transfer, finish
from shardwise.distributed.transports import PeerTransport, write_mean

Run = tuple[int, torch.Tensor]
"""Where some elements of a buffer start, and those."""

_CLOSE_ON_EXEC = 1
_SLOT_BYTES = 1 << 22
# Below this, a range travels as fast in a message, and the ranks need not wait for each other.
_WORTH_SHARING = 1 << 17
# Not from the count that all ranks keep alike, since hosts may need different numbers of signals.
_SIGNAL_TAG = 2**30 + 1


class Slots:
    """Two pieces of memory for each rank of a process group, which it writes in turn and its neighbours read.

    They have no name in any file system, so only their owner's user can open them, and they end with the processes.
    """

    def __init__(self) -> None:
        self.of: dict[int, torch.Tensor] | None = None
        """By place in the group, for the ranks of this host. None until they have been looked for."""
        self.turn = 0

    def connect(self, transport: PeerTransport) -> None:
        """Collective. If any rank cannot share, none does."""
        table, found = torch.zeros(transport.size, 4, dtype=torch.int64, device="cpu"), {}
        with contextlib.ExitStack() as files:
            with contextlib.suppress(OSError):
                found[transport.index], table[transport.index] = _create(files)
            finish(PeerTransport.gather(transport, table.view(-1)))
            near = (table[:, 0] == table[transport.index, 0]).nonzero().flatten().tolist()
            with contextlib.suppress(OSError, ValueError):
                found |= {peer: _open(*table[peer, 1:].tolist()) for peer in near if found and peer != transport.index}
            works = torch.full([transport.size], len(found) == len(near), dtype=torch.uint8, device="cpu")
            finish(PeerTransport.gather(transport, works))
        self.of = dict(sorted(found.items())) if works.all() and len(near) > 1 else {}


def _create(files: contextlib.ExitStack) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots, and what leads another process to them."""
    if sys.platform != "linux":
        raise OSError
    create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's builds of Python lack os.memfd_create
    if create is None or (file := create(b"shardwise", _CLOSE_ON_EXEC)) < 0:
        raise OSError
    files.callback(os.close, file)
    os.fchmod(file, 0o600)
    os.posix_fallocate(file, 0, 2 * _SLOT_BYTES)  # so that a lack of memory is an error here, and no signal later
    slots, mark = _map(file), secrets.randbits(63)
    slots.view(torch.int64)[0, 0] = mark
    host = [Path("/proc/sys/kernel/random/boot_id").read_text(), os.getuid()]
    host += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    key = int.from_bytes(hashlib.sha256(repr(host).encode()).digest()[:7], "little")
    return slots, torch.tensor([key, os.getpid(), file, mark], device="cpu")


def _open(process: int, file: int, mark: int) -> torch.Tensor:
    path = f"/proc/{process}/fd/{file}"
    if not os.readlink(path).startswith("/memfd:shardwise"):  # machines that were cloned while running look alike
        raise ValueError
    with open(path, "r+b") as opened:
        slots = _map(opened.fileno())
    if int(slots.view(torch.int64)[0, 0]) != mark:
        raise ValueError
    return slots


def _map(file: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(mmap.mmap(file, 2 * _SLOT_BYTES), dtype=torch.uint8).view(2, -1)


class SharedMemoryTransport(PeerTransport):
    """Large ranges pass through the slots a piece at a time, as soon as they are started. The results are the same.

    Ranks on other hosts get messages. So does the signal that a piece is ready, by which a lost rank is noticed.
    """

    def __init__(self, *arguments: Any, slots: Slots, is_only_group: bool) -> None:
        super().__init__(*arguments)
        self._is_only_group = is_only_group
        self._slots = slots

    def gather(self, full: torch.Tensor) -> Transfer:
        if not (near := self._near(full)):
            yield from super().gather(full)
            return
        ranges, far = full.view(self.size, -1), [peer for peer in self._peers if peer not in near]
        next(distant := self._swap([ranges[self.index]] * len(far), [ranges[peer] for peer in far], far))
        for part, slots in self._pieces(ranges.shape[1], full.dtype, 1):
            slots[self.index][0].copy_(ranges[self.index, part])
            self._signal(near)
            for peer in near:
                ranges[peer, part].copy_(slots[peer][0])
        yield
        finish(distant)

    def reduce_scatter(self, full: torch.Tensor, mean: torch.Tensor) -> Transfer:
        if not (near := self._near(full)):
            yield from super().reduce_scatter(full, mean)
            return
        ranges, far = full.view(self.size, -1), [peer for peer in self._peers if peer not in near]
        received = {peer: self._pool.take(mean.numel(), full.dtype, full.device) for peer in far}
        if far:  # even an empty swap takes a tag, and a rank that is in `reduce_runs` takes none
            finish(self._swap([ranges[peer] for peer in far], list(received.values()), far))
        self._reduce([(0, full)], mean, near, received)
        while received:
            self._pool.give_back(received.popitem()[1])
        if not (self._is_only_group and self.ends_at_once(full.nbytes)):
            yield  # all ranks of the mesh must start a reduction's next phase in the same round

    def reduce_runs(self, runs: Sequence[Run], mean: torch.Tensor) -> Transfer:
        """`reduce_scatter` of a buffer that has not been put together, and that `ends_at_once`. Gaps are left out."""
        self._reduce(runs, mean, self._peers, {})
        if not self._is_only_group:
            yield

    def _reduce(
        self, runs: Sequence[Run], mean: torch.Tensor, near: Sequence[int], received: Mapping[int, torch.Tensor]
    ) -> None:
        own_row = sum(peer < self.index for peer in near)
        for part, slots in self._pieces(len(mean), runs[0][1].dtype, len(near)):
            for row, peer in enumerate(near):
                for place, values in _within(runs, peer * len(mean), part):
                    slots[self.index][row, place].copy_(values)
            self._signal(near)
            terms = [received[p][part] if p in received else slots[p][own_row - (p < self.index)] for p in self._peers]
            for place, values in _within(runs, self.index * len(mean), part):
                write_mean([*(term[place] for term in terms), values], mean[part][place])

    def ends_at_once(self, size: int) -> bool:
        return size >= _WORTH_SHARING * self.size and len(self._slots.of or ()) == self.size

    def _near(self, full: torch.Tensor) -> list[int]:
        if full.nbytes < _WORTH_SHARING * self.size:
            return []
        if self._slots.of is None:
            self._slots.connect(self)
        return [peer for peer in self._slots.of or () if peer != self.index]

    def _pieces(self, size: int, dtype: torch.dtype, rows: int) -> Iterator[tuple[slice, dict[int, torch.Tensor]]]:
        """A slot is written again two pieces later. All have read it by then, or they would not have signalled."""
        slots, length = self._slots, _SLOT_BYTES // (64 * rows) * 64 // dtype.itemsize
        assert slots.of
        for start in range(0, size, length):
            count, slots.turn = min(length, size - start), 1 - slots.turn
            views = {peer: own[slots.turn].view(dtype)[: rows * count] for peer, own in slots.of.items()}
            yield slice(start, start + count), {peer: view.view(rows, count) for peer, view in views.items()}

    def _signal(self, near: Sequence[int]) -> None:
        sent, *received = torch.zeros(len(near) + 1, 1, dtype=torch.uint8, device="cpu")
        ends = [((peer, byte, False), (peer, sent, True)) for peer, byte in zip(near, received, strict=True)]
        finish(self._post([end for pair in ends for end in pair], _SIGNAL_TAG))


def _within(runs: Sequence[Run], offset: int, part: slice) -> Iterator[tuple[slice, torch.Tensor]]:
    """What lies in `part` of the range that starts at `offset`, and its place there."""
    first, stop = offset + part.start, offset + part.stop
    for start, values in runs:
        if (low := max(start, first)) < (high := min(start + values.numel(), stop)):
            yield slice(low - first, high - first), values[low - start : high - start]
