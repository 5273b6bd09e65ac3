"""Ranks say what they need before they communicate, so that a collective is never matched by call order alone.

In a *round* every rank sends every other a few integers: its requests, or the call that it is waiting in. All then
carry out the union of the requests in one order. A waiting rank keeps serving rounds until the others have caught up.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch

from shardwise.comm.transport import Transport, finish
from shardwise.errors import RankLostError, RankMismatchError

Request = tuple[int, int]
"""An action, and the number of what it acts on. Lower actions are served first."""

_CALL_BYTES = 120
_REQUESTS_PER_ROUND = 16
_HEADER = 2 + _CALL_BYTES // 8


class Level(IntEnum):
    """When all ranks wait, those at the lowest level go on: they may yet reach the calls that the others wait in."""

    RUNNING = 0
    FORWARD = 1
    METHOD = 2
    BACKWARD = 3
    TOGETHER = 4
    JOINED = 5


@dataclass(frozen=True)
class Call:
    level: Level
    name: str
    open_to_joined: bool = False
    """A rank that has run out of data may take part without having made the call."""


_RUNNING = Call(Level.RUNNING, "")


class Agreement:
    def __init__(self, transport: Transport | None, *, enabled: bool = True) -> None:
        self._transport = transport
        self._enabled = enabled and transport is not None
        self._lost: RankLostError | None = None
        self.rank = transport.index if transport else 0
        self.size = transport.size if transport else 1

    def request(self, requests: Sequence[Request], serve: Callable[[list[Request]], None]) -> None:
        """Have every rank serve these requests, and serve theirs."""
        for start in range(0, len(requests), _REQUESTS_PER_ROUND):
            serve(self._round(_RUNNING, requests[start : start + _REQUESTS_PER_ROUND])[1])

    def wait(self, call: Call, serve: Callable[[list[Request]], None]) -> Call:
        """Serve other ranks until this one may go on. Returns `call`, or the one that a joined rank must share."""
        while True:
            calls, requests = self._round(call, [])
            lowest = min(calls, key=lambda other: other.level)
            if lowest.level == Level.RUNNING:
                serve(requests)
            elif lowest.level >= Level.TOGETHER:
                if any(c != lowest and not (c.level == Level.JOINED and lowest.open_to_joined) for c in calls):
                    raise RankMismatchError(
                        f"every rank must make this call together, but {describe_by_rank([c.name for c in calls])}"
                    )
                return lowest
            elif call.level == lowest.level:
                return call

    def share(self, row: torch.Tensor) -> torch.Tensor:
        """Stack every rank's 1-D CPU tensor. All ranks must be known to be here, as after a wait at TOGETHER."""
        if self._transport is None:
            return row.unsqueeze(0)
        if self._lost:
            raise self._lost  # the connections are closed, and another attempt would blame the wrong rank
        table = row.repeat(self.size)
        try:
            finish(self._transport.gather(table))
        except RankLostError as error:
            self._lost = error
            raise
        return table.view(self.size, -1)

    def share_json(self, value: Any) -> list[Any]:
        """Like `share`, for any value that JSON can hold."""
        text = json.dumps(value).encode()
        longest = int(self.share(torch.tensor([len(text)], device="cpu")).max())
        table = self.share(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.tobytes()) for row in table.numpy()]

    def _round(self, call: Call, requests: Sequence[Request]) -> tuple[list[Call], list[Request]]:
        if not self._enabled:
            return [call], _in_serving_order(requests)
        name = memoryview(call.name.encode()[:_CALL_BYTES].ljust(_CALL_BYTES)).cast("q")
        numbers = [call.level, call.open_to_joined, *name, *(number for request in requests for number in request)]
        numbers += [-1] * (_HEADER + 2 * _REQUESTS_PER_ROUND - len(numbers))
        calls, union = [], []
        for row in self.share(torch.tensor(numbers, device="cpu")).numpy():
            calls.append(Call(Level(row[0]), row[2:_HEADER].tobytes().decode(errors="replace").rstrip(), bool(row[1])))
            union += [(action, unit) for action, unit in row[_HEADER:].reshape(-1, 2).tolist() if action >= 0]
        return calls, _in_serving_order(union)


def _in_serving_order(requests: Sequence[Request]) -> list[Request]:
    return sorted(dict.fromkeys(requests), key=lambda request: request[0])


def describe_by_rank(values: Sequence[str], verb: str = "in") -> str:
    """For example "ranks 0, 2: in step; rank 1: in save_checkpoint"."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(str(rank))
    return "; ".join(f"rank{'s' * (len(who) > 1)} {', '.join(who)}: {verb} {value}" for value, who in ranks.items())
