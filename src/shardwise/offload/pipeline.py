"""Brings offloaded state to the update in chunks: while one is worked on, later ones arrive and earlier ones leave."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from shardwise.distributed.streams import Streams
from shardwise.offload import disk

Key = TypeVar("Key")
Operands = Sequence[torch.Tensor | None]
"""Contiguous tensors of one size. The work is done on the device of the first, and only writes to those on another."""


@dataclass(frozen=True)
class OffloadPipeline:
    """The default, for state that is all in place, makes one chunk of everything."""

    chunk_size: int | None = None
    """In elements of each operand."""
    buffer_count: int = 4
    """How many chunks may be in memory at once."""
    failures: list[str] = field(default_factory=list)
    streams: Streams = field(default_factory=lambda: Streams(torch.device("cpu")))

    def carry(
        self, jobs: Sequence[tuple[Key, Operands]], changed: Sequence[bool]
    ) -> Iterator[Sequence[tuple[Key, Operands]]]:
        """Yield the jobs, cut and packed into chunks. `changed` says which operands the caller writes to.

        The host must have waited for the GPU's use of those that lie there.
        """
        if self.chunk_size is None:
            yield jobs
            return
        ahead = self.buffer_count // 2
        behind = self.buffer_count - 1 - ahead
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            chunks = _chunks(jobs, self.chunk_size)
            arriving: deque[_Passage] = deque()
            leaving: deque[Future[list[str]]] = deque()
            while True:
                while len(arriving) <= ahead and (chunk := next(chunks, None)):
                    arriving.append(_Passage(chunk, changed, self.streams, reader))
                if not arriving:
                    break
                passage = arriving.popleft()
                yield passage.arrive()
                leaving.append(passage.leave(writer))
                while len(leaving) > behind:
                    self.failures.extend(leaving.popleft().result())
            for departure in leaving:
                self.failures.extend(departure.result())
        self.streams.compute_waits_for_uploads()
        # Reading a page also maps its neighbours, some of which had already left.
        disk.evict(*(operand for _, operands in jobs for operand in operands if operand is not None))


def _chunks(jobs: Sequence[tuple[Key, Operands]], size: int) -> Iterator[list[tuple[Key, Operands]]]:
    chunk: list[tuple[Key, Operands]] = []
    room = size
    for key, whole in jobs:
        operands = [None if operand is None else operand.view(-1) for operand in whole]
        start, length = 0, max(operand.numel() for operand in operands if operand is not None)
        while start < length:
            count = min(room, length - start)
            chunk.append((key, [None if operand is None else operand[start : start + count] for operand in operands]))
            start, room = start + count, room - count
            if room == 0:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


class _Passage:
    """One chunk's way in and out. Making it starts the way in."""

    def __init__(
        self,
        chunk: Sequence[tuple[Any, Operands]],
        changed: Sequence[bool],
        streams: Streams,
        reader: ThreadPoolExecutor,
    ) -> None:
        self._streams = streams
        self._ready = [(key, list(operands)) for key, operands in chunk]
        self._on_disk: list[tuple[torch.Tensor, bool]] = []
        self._uploads: list[tuple[torch.Tensor, torch.Tensor]] = []
        for _, operands in self._ready:
            first = operands[0]
            for place, operand in enumerate(operands):
                if operand is None or first is None:
                    continue
                if disk.is_on_disk(operand):
                    self._on_disk.append((operand, changed[place]))
                elif operand.device != first.device:
                    operands[place] = staged = streams.stage(len(operand), operand.dtype)
                    self._uploads.append((staged, operand))
        self._reads = [reader.submit(disk.read_ahead, operand) for operand, _ in self._on_disk]

    def arrive(self) -> Sequence[tuple[Any, Operands]]:
        for read in self._reads:
            read.result()
        return self._ready

    def leave(self, writer: ThreadPoolExecutor) -> "Future[list[str]]":
        for copy, operand in self._uploads:
            self._streams.upload_staged(copy, operand)
        return writer.submit(self._write)

    def _write(self) -> list[str]:
        return [
            problem for operand, changed in self._on_disk if (problem := disk.write_behind(operand, changed=changed))
        ]
