"""Ranks say what they need before they communicate, so that a collective is never matched by call order alone.

In a *round* the ranks gather a few integers from each: its requests, or the call that it is waiting in. All then
carry out the union of the requests in one order. A waiting rank keeps serving rounds until the others have caught up.
A round in which a rank is absent is *void*: nothing is served. Rounds that repeat are replayed instead of held.
"""

import contextlib
import hashlib
import itertools
import json
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

from shardwise.distributed.messages import MESSAGE_BYTES, MOST_NUMBERS, MOST_REQUESTS, Heard, Message, Pass
from shardwise.distributed.messages import Call as Call
from shardwise.distributed.messages import Level as Level
from shardwise.distributed.messages import Request as Request
from shardwise.distributed.replay import Replay
from shardwise.distributed.streams import finish
from shardwise.distributed.transports import Transport
from shardwise.distributed.watchdog import Patience, Watchdog, is_blocked
from shardwise.errors import RankLostError, RankMismatchError

_PATIENCE_WITH_COMPUTATION = 3.0
_PATIENCE_WITH_ANYTHING = 60.0
# Among more ranks, digests go first, and messages follow only if they differ.
_FEW_RANKS = 32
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

    def __init__(self, hang_up: Callable[[], None], count_collectives: Callable[[], int]) -> None:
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
        self.last_heard: Heard | None = None
        self.replay = Replay(count_collectives)
        self.replayed_for: Server | None = None
        """It must outlive what is due, even if the script drops it."""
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
        self.numbers_heard: Any = None

    @property
    def can_carry_numbers(self) -> bool:
        """The next `wait` starts with a round, before anything is served."""
        return self._enabled and not self._registry.replay.due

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

    def request(self, requests: Sequence[Request], patience: Patience | None = None, during: Pass = Pass.NONE) -> bool:
        """Have every rank serve these requests, and serve theirs. With `patience`, False means to do without them."""
        batches = (tuple(requests[at : at + MOST_REQUESTS]) for at in range(0, len(requests), MOST_REQUESTS))
        return all(self._round(Message(self.number, _RUNNING, batch, during), patience) for batch in batches)

    def wait(
        self, call: Call, patience: Patience | None = None, during: Pass = Pass.NONE, numbers: Sequence[float] = ()
    ) -> Call:
        """Serve other ranks until this one may go on. Returns `call`, or the one that a joined rank must share.

        If all ranks bring `numbers`, and none has to serve another first, they are in `numbers_heard` afterwards.
        """
        self.numbers_heard = None
        while heard := self._round(Message(self.number, call, (), during, bool(numbers)), patience, numbers):
            if numbers and heard.numbers is not None and all(theirs.has_numbers for theirs in heard.messages):
                self.numbers_heard = heard.numbers[:, : len(numbers)]
            waiting, numbers = {(theirs.model, theirs.call) for theirs in heard.messages}, ()
            lowest = min((theirs.call for theirs in heard.messages), key=lambda other: other.level)
            if lowest.level >= Level.COLLECTIVE:
                apart = len({model for model, _ in waiting}) > 1
                others = [c for _, c in waiting if not (c.level == Level.JOINED and lowest.open_to_joined)]
                if apart or any(other != lowest for other in others):
                    each = map(heard.of, range(self.size))
                    names = [theirs.call.name + f" of model {theirs.model}" * apart for theirs in each]
                    raise RankMismatchError(f"every rank must make this call together, but {describe_by_rank(names)}")
                return lowest
            if lowest.level == Level.BACKWARD and (lowest.has_news or len(waiting) > 1):
                for model in sorted({model for model, other in waiting if other.level == Level.BACKWARD}):
                    self._registry.server(model).confer_after_backward()
            if call.level == lowest.level:
                break
        return call

    def serve_once(self, call: Call, ranks: Sequence[int], patience: Patience | None = None) -> list[Call]:
        """Take part in one round, and return what each of these ranks is in. With `patience`, it may be void."""
        heard = self._round(Message(self.number, call), patience) or self._registry.last_heard
        assert heard
        return [heard.of(rank).call for rank in ranks]

    def never_replay(self) -> None:
        """For a model whose ranks wait for each other outside rounds. All ranks call it, after a barrier."""
        self._registry.replay.enabled = False

    def forget_recordings(self) -> None:
        """Have steps repeat anew before they are replayed. All ranks must be here."""
        self._registry.replay.forget()

    def share(self, row: torch.Tensor) -> torch.Tensor:
        """Stack every rank's 1-D CPU tensor. All ranks must be known to be here, as after a barrier."""
        if self._transport is None:
            return row.unsqueeze(0)
        if self._registry.lost:
            raise self._registry.lost  # the connections are closed, and another attempt would blame the wrong rank
        table = row.new_empty(self.size, len(row))
        table[self.rank] = row
        try:
            with self.lock:
                self._registry.exchanges += 1
                finish(self._transport.gather(table.view(-1)))
        except RankLostError as error:
            self._registry.lost = error
            raise
        return table

    def share_json(self, value: Any) -> list[Any]:
        """Like `share`, for any value that JSON can hold."""
        text = json.dumps(value).encode()
        longest = int(self.share(torch.tensor([len(text)], device="cpu")).max())
        table = self.share(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.tobytes()) for row in table.numpy()]

    def require_same(self, what: str, facts: Mapping[str, str]) -> None:
        """Raise on every rank, naming the first fact that differs. Their order counts. All ranks must be here."""
        if len(self.share(torch.tensor([digest(facts)], device="cpu")).unique()) == 1:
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
            is_away &= not any(server.in_optimizer_step for server in servers) and not registry.replay.due
            if registry.exchanges == number and is_away and (not patience.only_if_blocked or is_blocked()):
                with contextlib.suppress(RankLostError):  # the script hears of it in its next round
                    self._exchange(Message(self.number, BLOCKED if is_blocked() else _ABSENT))
            return registry.exchanges > number
        finally:
            self.lock.release()

    def keep_up(self) -> None:
        """On the watchdog's thread: serve what is due, if the script may be waiting for a rank that waits for that."""
        registry = self._registry
        if not registry.replay.due or registry.lost or not self.lock.acquire(blocking=False):
            return
        try:
            away = time.monotonic() - registry.last_present
            if away >= _PATIENCE_WITH_ANYTHING or (away >= _PATIENCE_WITH_COMPUTATION and is_blocked()):
                with contextlib.suppress(Exception), torch.no_grad():  # the script hears of it in its next round
                    self._serve_in_turn(registry.replay.take_ahead())
        finally:
            self.lock.release()

    def stay_until_all_exit(self) -> bool:
        """At exit: be absent from every round, since another rank may yet read weights. Returns whether all did."""
        with contextlib.suppress(RankLostError):
            while True:
                heard = self._exchange(Message(self.number, _EXITED))
                if all(theirs.call.level == Level.EXITED for theirs in heard.messages):
                    return True
        return False

    def _round(self, message: Message, patience: Patience | None, numbers: Sequence[float] = ()) -> Heard | None:
        """Serve what any rank asks for. Returns None if, with `patience`, this rank must go on alone."""
        registry, replay = self._registry, self._registry.replay
        registry.editing = False
        if not self._enabled:
            self._serve([message])
            return Heard([message])
        with self.lock:
            message = replay.marked(message)
            if replay.due and not registry.lost:
                if replay.follows(message):
                    self._serve_in_turn([message])
                    return Heard([message])
                can_go_alone = message.during <= Pass.FORWARD
                self._serve_in_turn(replay.take_ahead(to_the_end=not can_go_alone))
                if can_go_alone:
                    if not message.requests:
                        replay.end_forward()
                    return None
            while True:
                if patience and registry.watchdog:
                    registry.watchdog.round_begins(registry.exchanges, patience, after_void=registry.last_was_void)
                heard = registry.last_heard = self._exchange(message, numbers)
                if patience and registry.watchdog:
                    registry.watchdog.round_ends()
                highest = max(theirs.call.level for theirs in heard.messages)
                registry.last_was_void = highest >= Level.ABSENT
                if not registry.last_was_void:
                    registry.last_present = time.monotonic()
                    self._serve(heard.messages)
                    return heard
                if patience:
                    return None
                if highest == Level.EXITED:
                    gone = next(rank for rank in range(self.size) if heard.of(rank).call.level == highest)
                    raise RankLostError(f"rank {self.rank} needs rank {gone}, which has exited")

    def _serve_in_turn(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._serve([message])
            self._registry.last_present = time.monotonic()

    def _serve(self, messages: Sequence[Message]) -> None:
        unions: dict[int, list[Request]] = {}
        for message in messages:
            if message.requests:
                unions.setdefault(message.model, []).extend(message.requests)
        for model, union in unions.items():
            server = self._registry.server(model)
            with self.counted_on():
                server.serve(sorted(dict.fromkeys(union), key=lambda request: request[0]))

    def _exchange(self, message: Message, numbers: Sequence[float] = ()) -> Heard:
        registry = self._registry
        with self.lock:
            own = (message := message._replace(has_strayed=registry.replay.has_strayed)).to_bytes()
            tail = np.array([*numbers, *[0.0] * (MOST_NUMBERS - len(numbers))], dtype=np.float64).tobytes()
            head = own if self.size <= _FEW_RANKS else hashlib.sha256(own).digest()[:8]
            table = self._share_bytes(head + tail)
            heads, all_numbers = table[:, : len(head)], table[:, len(head) :].view(np.float64)
            if (heads == heads[0]).all():
                heard = Heard([message], None, all_numbers)
            else:
                heard = Heard.decode(heads if len(head) == MESSAGE_BYTES else self._share_bytes(own), all_numbers)
            registry.replay.note(heard)
            registry.replayed_for = registry.servers.get(message.model) if registry.replay.due else None
        return heard

    def _share_bytes(self, row: bytes) -> Any:
        return self.share(torch.frombuffer(bytearray(row), dtype=torch.uint8)).numpy()


def digest(value: Any) -> int:
    """A number that a float64 holds exactly, for ranks to compare a value that JSON can hold."""
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:6], "little")


def describe_by_rank(values: Sequence[str], verb: str = "in") -> str:
    """For example "ranks 0, 2: in step; rank 1: in save_checkpoint"."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(str(rank))
    return "; ".join(f"rank{'s' * (len(who) > 1)} {', '.join(who)}: {verb} {value}" for value, who in ranks.items())
