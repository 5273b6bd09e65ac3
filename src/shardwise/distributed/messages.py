"""What a rank says in a round, and what all ranks have said."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

Request = tuple[int, int]
"""An action, and the number of what it acts on. Lower actions are served first."""

MOST_REQUESTS = 16
MOST_NUMBERS = 14
_FORMAT = struct.Struct(f"<200piB??B???B{2 * MOST_REQUESTS}i")
MESSAGE_BYTES = -(-_FORMAT.size // 8) * 8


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


class Pass(IntEnum):
    """What a rank is running. In the first two it can get weights without the other ranks."""

    EVALUATION = 0
    FORWARD = 1
    BACKWARD = 2
    NONE = 3


@dataclass(frozen=True)
class Call:
    level: Level
    name: str
    open_to_joined: bool = False
    """A rank that has run out of data may take part without having made the call."""
    has_news: bool = False
    """At the end of a backward: the ranks must confer, even if all are in the same call."""


class Message(NamedTuple):
    model: int
    call: Call
    requests: tuple[Request, ...] = ()
    during: Pass = Pass.NONE
    has_numbers: bool = False
    after_collective: bool = False
    """Since its last round in this pass, the script has run a collective of its own."""
    has_strayed: bool = False
    """Since the last round, the rank has done otherwise than the recording that was being replayed."""

    def to_bytes(self) -> bytes:
        call, numbers = self.call, [number for request in self.requests for number in request]
        numbers += [0] * (2 * MOST_REQUESTS - len(numbers))
        head = call.name.encode(), self.model, call.level, call.open_to_joined, call.has_news, self.during
        packed = _FORMAT.pack(
            *head, self.has_numbers, self.after_collective, self.has_strayed, len(self.requests), *numbers
        )
        return packed.ljust(MESSAGE_BYTES)

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Message":
        name, model, level, is_open, has_news, during, *rest = _FORMAT.unpack_from(packed)
        flags, count, numbers = rest[:3], rest[3], rest[4:]
        call = Call(Level(level), name.decode(errors="replace"), is_open, has_news)
        requests = tuple(zip(numbers[: 2 * count : 2], numbers[1::2], strict=False))
        return cls(model, call, requests, Pass(during), *flags)


@dataclass(frozen=True)
class Heard:
    """Python's work on it grows with the number of different messages, and not with that of the ranks."""

    messages: Sequence[Message]
    """Each once, in the order of the first ranks to have sent them."""
    choices: Any = None
    """Unless all sent the same, an array with each rank's place in `messages`."""
    numbers: Any = None
    """An array with a row for each rank."""

    @classmethod
    def decode(cls, rows: Any, numbers: Any) -> "Heard":
        """`rows` is an array with each rank's bytes."""
        each = np.ascontiguousarray(rows).view(f"V{MESSAGE_BYTES}").ravel()
        distinct, firsts, choices = np.unique(each, return_index=True, return_inverse=True)
        order = firsts.argsort()
        return cls([Message.from_bytes(row) for row in distinct[order].tolist()], order.argsort()[choices], numbers)

    @property
    def unanimous(self) -> Message | None:
        return self.messages[0] if len(self.messages) == 1 else None

    def of(self, rank: int) -> Message:
        return self.messages[0 if self.choices is None else self.choices[rank]]
