"""A simulated link between the ranks: messages queue for its bandwidth, and each arrives after a delay."""

import time
from typing import Any

from shardwise.distributed.streams import Transfer
from shardwise.distributed.transports import PeerTransport
from shardwise.sharding.scheduler import Scheduler

DELAY_SECONDS, BYTES_A_SECOND = 0.002, 250e6


def slow_down() -> None:
    swap, free_at = PeerTransport._swap, 0.0

    def delayed(self: PeerTransport, outgoing: Any, incoming: Any) -> Transfer:
        nonlocal free_at
        size, sent_at = sum(tensor.nbytes for tensor in outgoing), time.perf_counter()
        if size > 1500:  # a single packet slips in between those of a long message
            free_at = sent_at = max(free_at, sent_at) + size / BYTES_A_SECOND
        yield from swap(self, outgoing, incoming)
        time.sleep(max(0.0, sent_at + DELAY_SECONDS - time.perf_counter()))

    PeerTransport._swap = delayed


def prefetch_first() -> None:
    """The order that the scheduler avoids: the next unit's gather starts before this one's."""
    unshard, prefetch, put_off = Scheduler._unshard, Scheduler._prefetch, []

    def both(self: Scheduler, *arguments: Any) -> None:
        prefetch(self, *arguments)
        unshard(self, *put_off.pop())

    Scheduler._unshard = lambda _, *arguments: put_off.append(arguments)
    Scheduler._prefetch = both
