"""Gathers and reductions among one group of ranks."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from shardwise.distributed.pool import BufferPool
from shardwise.distributed.stalls import Stalls
from shardwise.distributed.streams import Streams, Transfer, finish
from shardwise.errors import RankLostError

# Half values are summed in fp32 a piece at a time, so that the temporary stays in cache.
_SUM_PIECE = 1 << 17
_UNUSED_TAG = 2**30
# Up to this many ranks, usually of one machine, sending each its own part costs what a ring does.
_FEW_RANKS = 8
_ASKED_DIRECTLY = 4


class Message(NamedTuple):
    rank: int
    """The other end, as a rank of the job."""
    tensor: torch.Tensor
    is_outgoing: bool


class Transport(Protocol):
    """Buffers are 1-D and cut into `size` equal ranges, of which this rank owns number `index`."""

    size: int
    index: int

    def gather(self, full: torch.Tensor) -> Transfer:
        """Fill the other ranks' ranges of `full`. Yields exactly once."""

    def gather_parts(self, full: torch.Tensor, parts: Mapping[int, slice]) -> Transfer:
        """Like `gather`, where `parts` gives the range of each rank of the job that holds any."""

    def exchange(self, messages: Sequence[Message]) -> Transfer:
        """Send and receive. All ranks call it, and the two ends list their messages in the same order."""

    def reduce_scatter(self, full: torch.Tensor, mean: torch.Tensor) -> Transfer:
        """Write the mean over ranks of this rank's range to `mean`. `full` is only read."""

    def ends_at_once(self, size: int) -> bool:
        """Whether a transfer of a buffer of so many bytes is over when it first yields."""


def own_range(full: torch.Tensor, transport: Transport) -> torch.Tensor:
    return full.view(transport.size, -1)[transport.index]


class PeerTransport:
    """Sends and receives between pairs of ranks, which on gloo is several times faster than its collectives."""

    def __init__(
        self, group: dist.ProcessGroup, tags: Iterator[int], pool: BufferPool, timeout: timedelta, stalls: Stalls
    ) -> None:
        self._group = group
        self._stalls = stalls
        self._pool = pool
        self._timeout = timeout
        self._tags = tags
        self._ranks = dist.get_process_group_ranks(group)
        self._places = {rank: place for place, rank in enumerate(self._ranks)}
        self.size = group.size()
        self.index = group.rank()
        self._peers = [peer for peer in range(self.size) if peer != self.index]

    def gather(self, full: torch.Tensor) -> Transfer:
        ranges = full.view(self.size, -1)
        yield from self._swap([ranges[self.index]] * len(self._peers), [ranges[peer] for peer in self._peers])

    def gather_parts(self, full: torch.Tensor, parts: Mapping[int, slice]) -> Transfer:
        ranges = [full[parts.get(rank, slice(0))].view(torch.uint8) for rank in self._ranks]
        yield from self._swap([ranges[self.index]] * len(self._peers), [ranges[peer] for peer in self._peers])

    def reduce_scatter(self, full: torch.Tensor, mean: torch.Tensor) -> Transfer:
        ranges = full.view(self.size, -1)
        spares = [self._pool.take(mean.numel(), full.dtype, full.device) for _ in self._peers[1:]]
        first = mean if mean.dtype == full.dtype else self._pool.take(mean.numel(), full.dtype, full.device)
        yield from self._swap([ranges[peer] for peer in self._peers], [first, *spares])
        write_mean([first, *spares, ranges[self.index]], mean)
        for spare in spares if first is mean else [first, *spares]:
            self._pool.give_back(spare)

    def exchange(self, messages: Sequence[Message]) -> Transfer:
        yield from self._post([(self._places[rank], tensor, is_outgoing) for rank, tensor, is_outgoing in messages])

    def ends_at_once(self, size: int) -> bool:
        return False

    def _swap(
        self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], peers: Sequence[int] | None = None
    ) -> Transfer:
        pairs = zip(self._peers if peers is None else peers, outgoing, incoming, strict=True)
        yield from self._post(
            [end for peer, sent, received in pairs for end in ((peer, received, False), (peer, sent, True))]
        )

    def _post(self, messages: Sequence[tuple[int, torch.Tensor, bool]], tag: int | None = None) -> Transfer:
        tag = next(self._tags) % _UNUSED_TAG if tag is None else tag
        posted = []
        try:
            for peer, tensor, is_outgoing in messages:
                if tensor.numel():
                    posted.append((peer, (self._group.send if is_outgoing else self._group.recv)([tensor], peer, tag)))
        except RuntimeError as error:
            raise self._lost(peer, error) from None
        yield
        with self._stalls:
            for peer, message in posted:
                try:
                    message.wait(self._timeout)
                except RuntimeError as error:
                    raise self._lost(peer, error) from None

    def _lost(self, peer: int, error: RuntimeError) -> RankLostError:
        rank, seconds = self._ranks[peer], self._timeout.total_seconds()
        if "timed out" in str(error).lower():
            return RankLostError(
                f"rank {rank} did not answer rank {dist.get_rank()} within {seconds:g} s: "
                "it is stalled or cut off, waits for a rank that is, or is in a collective that this one has not "
                f"called.\n{self._stalls.describe()}"
            )
        cause = re.sub(
            r"^\[.*?\] |\. This is typically.*", "", str(error).partition("\n")[0]
        )  # gloo's place and advice
        return RankLostError(
            f"rank {dist.get_rank()} lost its connection to rank {rank}, which has failed or exited ({cause})"
        )


class DoublingTransport(PeerTransport):
    """For a few numbers from each rank. Bruck's all-gather takes log2(size) messages, and has no time to yield."""

    def gather(self, full: torch.Tensor) -> Transfer:
        if self.size <= _ASKED_DIRECTLY:
            yield from super().gather(full)
            return
        rows, known = full.view(self.size, -1), 1
        rotated = torch.empty_like(rows)
        rotated[0] = rows[self.index]
        while known < self.size:
            count, ahead, behind = min(known, self.size - known), self.index + known, self.index - known
            arriving = (ahead % self.size, rotated[known : known + count], False)
            finish(self._post([arriving, (behind % self.size, rotated[:count], True)]))
            known += count
        rows[self.index :], rows[: self.index] = rotated.split([self.size - self.index, self.index])
        yield


def hang_up(group: dist.ProcessGroup) -> None:
    """Make every wait of the other ranks of a gloo group fail at once. gloo closes all connections at a timeout."""
    with contextlib.suppress(RuntimeError):
        peer = (group.rank() + 1) % group.size()
        group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def write_mean(terms: Sequence[torch.Tensor], mean: torch.Tensor) -> None:
    """`mean` may be the first term."""
    if len(terms) == 2 and terms[0].dtype == mean.dtype:
        torch.lerp(terms[0], terms[1], 0.5, out=mean)  # one pass, which computes half values in fp32
        return
    columns: Iterable[tuple[torch.Tensor, ...]] = zip(*(t.split(_SUM_PIECE) for t in [mean, *terms]), strict=True)
    for target, first, *others in columns:
        total = first.to(torch.promote_types(first.dtype, torch.float32))
        for other in others:
            total += other
        torch.div(total, len(terms), out=target)


class CollectiveTransport:
    """The backend's own collectives, on the current stream. `Streams.overlapped` takes them off the compute stream."""

    def __init__(self, group: dist.ProcessGroup, streams: Streams) -> None:
        self._group = group
        self._streams = streams
        self.size = group.size()
        self.index = group.rank()

    def gather(self, full: torch.Tensor) -> Transfer:
        _all_gather(full, own_range(full, self), self._in_turn())
        yield

    def gather_parts(self, full: torch.Tensor, parts: Mapping[int, slice]) -> Transfer:
        for rank, part in parts.items():
            dist.broadcast(full[part].view(torch.uint8), rank, self._in_turn())
        yield

    def exchange(self, messages: Sequence[Message]) -> Transfer:
        group = self._in_turn()
        operations = [
            dist.P2POp(dist.isend if is_outgoing else dist.irecv, tensor, rank, group)
            for rank, tensor, is_outgoing in messages
        ]
        for work in dist.batch_isend_irecv(operations) if operations else []:
            work.wait()
        yield

    def reduce_scatter(self, full: torch.Tensor, mean: torch.Tensor) -> Transfer:
        """Half values are summed in fp32, as between CPUs. NCCL would round after each term."""
        wide = torch.promote_types(full.dtype, torch.float32)
        if wide != full.dtype and self.size <= _FEW_RANKS:
            dist.all_to_all_single(terms := torch.empty_like(full), full, group=self._in_turn())
            total = terms.view(self.size, -1).sum(0, dtype=wide)
        else:
            total = mean if mean.dtype == wide else torch.empty_like(mean, dtype=wide)
            _reduce_scatter(total, full.to(wide), group=self._in_turn())
        torch.div(total, self.size, out=mean)
        yield

    def ends_at_once(self, size: int) -> bool:
        return False

    def _in_turn(self) -> dist.ProcessGroup:
        self._streams.before_collective()
        return self._group


# torch 2.13 renamed both, and warns on the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
