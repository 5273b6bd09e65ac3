"""Give each of torchrun's attempts its own keys in the store, which outlives them.

Otherwise a restarted rank reads the addresses of the ranks before it. The restart count cannot name an attempt: it
differs between machines, and stays the same when one joins.
"""

import time
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from shardwise.errors import RankLostError

_POLL_SECONDS = 0.02


def store_of_this_attempt(rank: int, world_size: int, timeout: timedelta) -> Store:
    """Collective. Each rank draws a ticket that no earlier rank had, and rank 0 answers it with its own."""
    shared, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=timeout))  # type: ignore[attr-defined]
    store = PrefixStore("shardwise", shared)
    ticket = str(store.add("tickets", 1))
    if rank == 0:
        attempt = ticket
        _answer(store, attempt, world_size, timeout)
    else:
        store.set(f"ticket of/{rank}", ticket)
        try:
            attempt = store.get(f"answer to/{ticket}").decode()
        except dist.DistError as error:
            raise RankLostError(f"rank 0 did not answer at start-up: {str(error).splitlines()[0]}") from None
        store.set(f"{attempt}/joined/{rank}", "")
    return PrefixStore(attempt, store)


def _answer(store: Store, attempt: str, world_size: int, timeout: timedelta) -> None:
    """A ticket may still be that of a dead rank, so only joining counts."""
    deadline = time.monotonic() + timeout.total_seconds()
    missing = list(range(1, world_size))
    while missing := [rank for rank in missing if not store.check([f"{attempt}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise RankLostError(f"rank(s) {', '.join(map(str, missing))} did not start within {timeout}")
        for key in (f"ticket of/{rank}" for rank in missing):
            if store.check([key]):
                store.set(f"answer to/{store.get(key).decode()}", attempt)
        time.sleep(_POLL_SECONDS)
