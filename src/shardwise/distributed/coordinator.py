"""Ranks say what they need before they communicate, so that a collective is never matched by call order alone.

In a *round* every rank sends every other a few integers: its requests, or the call that it is waiting in. All then
carry out the union of the requests in one order. A waiting rank keeps serving rounds until the others have caught up.
A round in which a rank is absent is *void*: nothing is served.
"""

import contextlib
import hashlib
import itertools
import json
import struct
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import torch
import torch.distributed as dist

from shardwise.distributed.streams import finish
from shardwise.distributed.transports import Transport
from shardwise.distributed.watchdog import Patience, Watchdog, is_blocked
from shardwise.errors import RankLostError, RankMismatchError

Request = tuple[int, int]
"""An action, and the number of what it acts on. Lower actions are served first."""

_REQUESTS_PER_ROUND = 16
_PATIENCE_WITH_COMPUTATION = 3.0
_MESSAGE = struct.Struct(f"<200piB??B{2 * _REQUESTS_PER_ROUND}i")


class Level(IntEnum):
    """When all ranks wait, those at the lowest level go on: they may yet reach the calls that the others wait in."""

    RUNNING = 0
    FORWARD = 1
    METHOD = 2
    BACKWARD = 3
    COLLECTIVE = 4
    JOINED = 5
    ABSENT = 6
    """The rank's script is elsewhere, and its watchdog stands in."""
    EXITED = 7


@dataclass(frozen=True)
class Call:
    level: Level
    name: str
    open_to_joined: bool = False
    """A rank that has run out of data may take part without having made the call."""
    has_news: bool = False
    """At the end of a backward: the ranks must confer, even if all are in the same call."""


_RUNNING, _ABSENT, _EXITED = (Call(level, "") for level in (Level.RUNNING, Level.ABSENT, Level.EXITED))
BLOCKED = Call(Level.ABSENT, "a call of torch.distributed")


class Server(Protocol):
    """A model, as the other ranks need it."""

    in_optimizer_step: bool

    @property
    def is_computing(self) -> bool:
        """It will soon come to a round by itself."""

    def serve(self, requests: list[Request]) -> None: ...

    def answer(self, action: str, **fields: Any) -> Any:
        """A rank that acts alone asks this, on the side channel's thread."""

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
        self.watchdog: Watchdog | None = None
        self.exchanges = 0
        """So far. All ranks count alike."""
        self.last_present = time.monotonic()
        self.last_was_void = False
        self.last_calls: list[Call] = []
        self.may_be_read = False
        """A model has weights that no rank holds whole."""

    def server(self, model: int) -> Server:
        if (server := self.servers.get(model)) is None:
            raise RankMismatchError(f"another rank still uses a sharded model that rank {dist.get_rank()} has deleted")
        return server


class Coordinator:
    """One model's part in the rounds. Its `rank` and `size` count within the model's mesh."""

    def __init__(self, transport: Transport | None, registry: Registry, *, enabled: bool = True) -> None:
        self._transport = transport
        self._registry = registry
        self._enabled = enabled and transport is not None
        self.number = next(registry.numbers)
        self.lock = registry.lock
        """Held by a thread while it schedules, communicates or changes shards. The rank is never absent meanwhile."""
        self.rank = transport.index if transport else 0
        self.size = transport.size if transport else 1

    @property
    def editing(self) -> bool:
        return self._registry.editing

    def begin_editing(self) -> None:
        """After a barrier: until the next round, no rank can be asked for its gradients or state."""
        self._registry.editing = True

    def expect_reads(self) -> None:
        """Have this rank stay at exit for others that may still read its shards."""
        self._registry.may_be_read |= self._enabled

    def served_by(self, server: Server) -> None:
        self._registry.servers[self.number] = server

    def request(self, requests: Sequence[Request], patience: Patience | None = None) -> bool:
        """Have every rank serve these requests, and serve theirs. Returns False if, with `patience`, one was absent."""
        batches = (requests[at : at + _REQUESTS_PER_ROUND] for at in range(0, len(requests), _REQUESTS_PER_ROUND))
        return all(self._round(_RUNNING, batch, patience) for batch in batches)

    def wait(self, call: Call, patience: Patience | None = None) -> Call:
        """Serve other ranks until this one may go on. Returns `call`, or the one that a joined rank must share."""
        while True:
            if not (waiting := self._round(call, [], patience)):
                return call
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
                    self._registry.server(model).confer_after_backward()
            if call.level == lowest.level:
                return call

    def serve_once(self, call: Call, ranks: Sequence[int], patience: Patience | None = None) -> list[Call]:
        """Take part in one round, and return what each of these ranks is in. With `patience`, it may be void."""
        self._round(call, [], patience)
        return [self._registry.last_calls[rank] for rank in ranks]

    def share(self, row: torch.Tensor) -> torch.Tensor:
        """Stack every rank's 1-D CPU tensor. All ranks must be known to be here, as after a barrier."""
        if self._transport is None:
            return row.unsqueeze(0)
        if self._registry.lost:
            raise self._registry.lost  # the connections are closed, and another attempt would blame the wrong rank
        table = torch.cat([row] * self.size)
        try:
            with self.lock:
                self._registry.exchanges += 1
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

    @property
    def is_alone(self) -> bool:
        """A rank was absent from this one's last round."""
        return self._registry.last_was_void

    def stand_in(self, number: int, patience: Patience) -> bool:
        """On the watchdog's thread: be absent from this round, if the script is. Returns False if it is too soon."""
        registry = self._registry
        if registry.exchanges > number or registry.lost:
            return True
        if not self.lock.acquire(blocking=False):
            return False
        try:
            servers = [server for held in registry.servers.valuerefs() if (server := held())]
            least = _PATIENCE_WITH_COMPUTATION * any(server.is_computing for server in servers)
            is_away = time.monotonic() - registry.last_present >= max(patience.seconds, least)
            is_away &= not any(server.in_optimizer_step for server in servers)
            if registry.exchanges == number and is_away and (not patience.only_if_blocked or is_blocked()):
                with contextlib.suppress(RankLostError):  # the script hears of it in its next round
                    self._exchange(BLOCKED if is_blocked() else _ABSENT, [])
            return registry.exchanges > number
        finally:
            self.lock.release()

    def stay_until_all_exit(self) -> None:
        """At exit: be absent from every round, since another rank may yet read weights."""
        with contextlib.suppress(RankLostError):
            while any(call.level != Level.EXITED for _, call, _ in self._exchange(_EXITED, [])):
                pass

    def _round(self, call: Call, requests: Sequence[Request], patience: Patience | None) -> list[tuple[int, Call]]:
        """Serve what any rank asks for. Returns each rank's model and call, or nothing if `patience` ran out."""
        registry = self._registry
        registry.editing = False
        if not self._enabled:
            return self._serve([(self.number, call, requests)])
        with self.lock:
            while True:
                if patience and registry.watchdog:
                    registry.watchdog.round_begins(registry.exchanges, patience, after_void=registry.last_was_void)
                messages = self._exchange(call, requests)
                if patience and registry.watchdog:
                    registry.watchdog.round_ends()
                registry.last_calls = [theirs for _, theirs, _ in messages]
                levels = [theirs.level for theirs in registry.last_calls]
                registry.last_was_void = max(levels) >= Level.ABSENT
                if not registry.last_was_void:
                    registry.last_present = time.monotonic()
                    return self._serve(messages)
                if patience:
                    return []
                if Level.EXITED in levels:
                    raise RankLostError(f"rank {self.rank} needs rank {levels.index(Level.EXITED)}, which has exited")

    def _serve(self, messages: Sequence[tuple[int, Call, Sequence[Request]]]) -> list[tuple[int, Call]]:
        unions: dict[int, list[Request]] = {}
        for model, _, theirs in messages:
            if theirs:
                unions.setdefault(model, []).extend(theirs)
        for model, union in unions.items():
            server = self._registry.server(model)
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
