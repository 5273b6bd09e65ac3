"""Ranks say what they need before they communicate, so that a collective is never matched by call order alone.

In a *round* every rank sends every other a few integers: its requests, or the call that it is waiting in. All then
carry out the union of the requests in one order. A waiting rank keeps serving rounds until the others have caught up.
"""

import contextlib
import hashlib
import itertools
import json
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import torch

from shardwise.distributed.streams import finish
from shardwise.distributed.transports import Transport
from shardwise.errors import RankLostError, RankMismatchError

Request = tuple[int, int]
"""An action, and the number of what it acts on. Lower actions are served first."""

_REQUESTS_PER_ROUND = 16
_MESSAGE = struct.Struct(f"<200piB??B{2 * _REQUESTS_PER_ROUND}i")


class Level(IntEnum):
    """When all ranks wait, those at the lowest level go on: they may yet reach the calls that the others wait in."""

    RUNNING = 0
    FORWARD = 1
    METHOD = 2
    BACKWARD = 3
    COLLECTIVE = 4
    JOINED = 5


@dataclass(frozen=True)
class Call:
    level: Level
    name: str
    open_to_joined: bool = False
    """A rank that has run out of data may take part without having made the call."""
    has_news: bool = False
    """At the end of a backward: the ranks must confer, even if all are in the same call."""


_RUNNING = Call(Level.RUNNING, "")


class Server(Protocol):
    """A model, as the other ranks need it."""

    def serve(self, requests: list[Request]) -> None: ...

    def confer_after_backward(self) -> None:
        """Called on all ranks at once, when their backwards have ended differently or with news."""


class Registry:
    """The models on one set of ranks, numbered alike on all. A rank that waits in one serves the others too."""

    def __init__(self, hang_up: Callable[[], None]) -> None:
        self.hang_up = hang_up
        self.numbers = itertools.count()
        self.servers: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()
        self.lost: RankLostError | None = None
        self.lock = threading.RLock()
        self.editing = False
        """No round has passed since all ranks agreed that they are editing."""


class Coordinator:
    """One model's part in the rounds. Its `rank` and `size` count within the model's mesh."""

    def __init__(self, transport: Transport | None, registry: Registry, *, enabled: bool = True) -> None:
        self._transport = transport
        self._registry = registry
        self._enabled = enabled and transport is not None
        self.number = next(registry.numbers)
        self.lock = registry.lock
        """Held by a thread while it schedules or communicates."""
        self.rank = transport.index if transport else 0
        self.size = transport.size if transport else 1

    @property
    def editing(self) -> bool:
        return self._registry.editing

    def begin_editing(self) -> None:
        """After a barrier: until the next round, no rank can be asked for what it holds."""
        self._registry.editing = True

    def served_by(self, server: Server) -> None:
        self._registry.servers[self.number] = server

    def request(self, requests: Sequence[Request]) -> None:
        """Have every rank serve these requests, and serve theirs."""
        for start in range(0, len(requests), _REQUESTS_PER_ROUND):
            self._round(_RUNNING, requests[start : start + _REQUESTS_PER_ROUND])

    def wait(self, call: Call) -> Call:
        """Serve other ranks until this one may go on. Returns `call`, or the one that a joined rank must share."""
        while True:
            waiting = self._round(call, [])
            models, calls = zip(*waiting, strict=True)
            lowest: Call = min(calls, key=lambda other: other.level)
            if lowest.level >= Level.COLLECTIVE:
                apart = len(set(models)) > 1
                if apart or any(c != lowest and not (c.level == Level.JOINED and lowest.open_to_joined) for c in calls):
                    names = [c.name + f" of model {model}" * apart for model, c in waiting]
                    raise RankMismatchError(f"every rank must make this call together, but {describe_by_rank(names)}")
                return lowest
            if lowest.level == Level.BACKWARD and (lowest.has_news or len(set(waiting)) > 1):
                for model in sorted({model for model, other in waiting if other.level == Level.BACKWARD}):
                    self._server(model).confer_after_backward()
            if call.level == lowest.level:
                return call

    def share(self, row: torch.Tensor) -> torch.Tensor:
        """Stack every rank's 1-D CPU tensor. All ranks must be known to be here, as after a wait at TOGETHER."""
        if self._transport is None:
            return row.unsqueeze(0)
        if self._registry.lost:
            raise self._registry.lost  # the connections are closed, and another attempt would blame the wrong rank
        table = torch.cat([row] * self.size)
        try:
            finish(self._transport.gather(table))
        except RankLostError as error:
            self._registry.lost = error
            raise
        return table.view(self.size, -1)

    def share_json(self, value: Any) -> list[Any]:
        """Like `share`, for any value that JSON can hold."""
        text = json.dumps(value).encode()
        longest = int(self.share(torch.tensor([len(text)], device="cpu")).max())
        table = self.share(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.tobytes()) for row in table.numpy()]

    def require_same(self, what: str, facts: Mapping[str, str]) -> None:
        """Raise on every rank, naming the first fact that differs. Their order counts. All ranks must be here."""
        if len(set(self.share_json(digest(facts)))) == 1:
            return
        everyone = self.share_json(facts)
        for name in dict.fromkeys(name for theirs in everyone for name in theirs):
            values = [theirs.get(name, "absent") for theirs in everyone]
            if len(set(values)) > 1:
                raise RankMismatchError(f"ranks differ in their {what}, at {name} ({describe_by_rank(values, 'is')})")
        raise RankMismatchError(f"ranks have the parts of their {what} in different orders")

    @contextlib.contextmanager
    def counted_on(self) -> Iterator[None]:
        """Around work that the other ranks already wait for. If it raises, their waits fail at once too."""
        try:
            yield
        except Exception as error:
            if self._transport and not self._registry.lost:
                lost = RankLostError(
                    f"rank {self.rank} broke off its connections after {type(error).__name__}: {error}"
                )
                self._registry.lost = error if isinstance(error, RankLostError) else lost
                self._registry.hang_up()
            raise

    def _server(self, model: int) -> Server:
        if (server := self._registry.servers.get(model)) is None:
            raise RankMismatchError(f"another rank still uses a sharded model that rank {self.rank} has deleted")
        return server

    def _round(self, call: Call, requests: Sequence[Request]) -> list[tuple[int, Call]]:
        """Serve what any rank asks for. Returns each rank's model and call."""
        self._registry.editing = False
        messages = self._exchange(call, requests) if self._enabled else [(self.number, call, requests)]
        unions: dict[int, list[Request]] = {}
        for model, _, theirs in messages:
            if theirs:
                unions.setdefault(model, []).extend(theirs)
        for model, union in unions.items():
            server = self._server(model)
            with self.counted_on():
                server.serve(sorted(dict.fromkeys(union), key=lambda request: request[0]))
        return [(model, theirs) for model, theirs, _ in messages]

    def _exchange(self, call: Call, requests: Sequence[Request]) -> list[tuple[int, Call, Sequence[Request]]]:
        numbers = [number for request in requests for number in request]
        numbers += [0] * (2 * _REQUESTS_PER_ROUND - len(numbers))
        message = _MESSAGE.pack(
            call.name.encode(), self.number, call.level, call.open_to_joined, call.has_news, len(requests), *numbers
        )
        table = self.share(torch.frombuffer(bytearray(message), dtype=torch.uint8)).numpy().tobytes()
        messages: list[tuple[int, Call, Sequence[Request]]] = []
        for name, model, level, open_to_joined, has_news, count, *numbers in _MESSAGE.iter_unpack(table):
            theirs = Call(Level(level), name.decode(errors="replace"), open_to_joined, has_news)
            messages.append((model, theirs, list(zip(numbers[: 2 * count : 2], numbers[1::2], strict=False))))
        return messages


def digest(value: Any) -> int:
    """A number that a float64 holds exactly, for ranks to compare a value that JSON can hold."""
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:6], "little")


def describe_by_rank(values: Sequence[str], verb: str = "in") -> str:
    """For example "ranks 0, 2: in step; rank 1: in save_checkpoint"."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(str(rank))
    return "; ".join(f"rank{'s' * (len(who) > 1)} {', '.join(who)}: {verb} {value}" for value, who in ranks.items())
