"""Rounds that went the same way in the last steps need not be held again.

A *recording* is a run of rounds in which all ranks said the same: requests of a forward, the wait that ends it, and
requests of a backward. Once it has repeated, its first round stands for all. Every rank then serves all of it, in
order, whatever its own script does, before it takes part in another round. All of this follows from rounds that all
ranks have heard, so they decide alike.

No recording spans a collective of the script's own inside a pass, where a rank could wait for one that is serving.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from shardwise.distributed.messages import Heard, Level, Message, Pass

_FIRST_REPEATS = 2
_BACK_OFF = 4
_MOST_MESSAGES = 1 << 17
_MOST_EVALUATIONS = 16


@dataclass
class _Recording:
    messages: list[Message]
    repeats: int = 0
    needed: int = _FIRST_REPEATS


class Replay:
    def __init__(self, count_collectives: Callable[[], int]) -> None:
        """`count_collectives` gives the number that the script has run so far."""
        self._count_collectives = count_collectives
        self._collectives = 0
        self._last: Message | None = None
        self.enabled = True
        self.due: deque[Message] = deque()
        """What is left of the recording that is being replayed."""
        self.has_strayed = False
        self._in_backward = False
        self._known: dict[object, _Recording] = {}
        self._stored = 0
        self._current: _Recording | None = None
        self._taken: list[Message] | None = None
        self._last_barrier = -1
        self._opened: Counter[Message] | None = Counter()
        """The first rounds since the last barrier, which tell micro-batches apart. None once ranks have differed."""

    def marked(self, message: Message) -> Message:
        """The script's next message, with `after_collective` filled in."""
        last, self._last = self._last, message
        if message.during is Pass.NONE or not self.enabled:
            return message
        before, self._collectives = self._collectives, self._count_collectives()
        in_one_pass = last and last.requests and _is_backward(last) == _is_backward(message) and last.during < Pass.NONE
        return message._replace(after_collective=True) if in_one_pass and before != self._collectives else message

    def follows(self, message: Message) -> bool:
        """Whether this is what comes next. It is then no longer due."""
        self._in_backward |= _is_backward(message)
        if follows := message == self.due[0]:
            self.due.popleft()
        self.has_strayed |= not follows
        return follows

    def take_ahead(self, *, to_the_end: bool = False) -> list[Message]:
        """What a rank that does not follow must serve now.

        Before its own backward it takes in no gradients, since its script may yet call `zero_grad`. For the same
        reason its forward stays due until it has ended: in a round, the rank might be asked to reduce.
        """
        taken = []
        while self.due and (
            to_the_end or self._in_backward or (self.due[0].during <= Pass.FORWARD and self.due[0].requests)
        ):
            taken.append(self.due.popleft())
        self.has_strayed |= bool(taken)
        return taken

    def end_forward(self) -> None:
        if self.due and not self.due[0].requests:
            self.due.popleft()

    def note(self, heard: Heard) -> None:
        """After every round."""
        message, taken = heard.unanimous, self._taken
        if taken is not None and message and _continues(taken[-1], message) and len(taken) < _MOST_MESSAGES:
            taken.append(message)
            return
        self._close(heard)
        if all(theirs.call.level == Level.COLLECTIVE for theirs in heard.messages):
            self._last_barrier, self._opened = heard.messages[0].model, Counter()
        elif message is None or message.has_strayed:
            self._opened = None
        elif message.requests and message.during is not Pass.NONE and self._opened is not None and self.enabled:
            self._opened[message] += 1
            if message.during is not Pass.EVALUATION or self._opened[message] <= _MOST_EVALUATIONS:
                self._open(message, (self._last_barrier, message, self._opened[message]))

    def forget(self) -> None:
        self._known, self._stored = {}, 0

    def _open(self, first: Message, key: object) -> None:
        if self._stored > _MOST_MESSAGES:
            self.forget()
        self._current = recording = self._known.setdefault(key, _Recording([]))
        self._in_backward = _is_backward(first)
        if recording.repeats >= recording.needed:
            self.due.extend(recording.messages[1:])
        else:
            self._taken = [first]

    def _close(self, heard: Heard) -> None:
        recording, taken = self._current, self._taken
        self._current, self._taken, self.has_strayed = None, None, False
        self.due.clear()  # only a rank that has exited has any left
        if recording is None:
            return
        if taken is None and any(theirs.has_strayed for theirs in heard.messages):
            recording.repeats, recording.needed = 0, recording.needed * _BACK_OFF
        elif taken is not None:
            is_whole = heard.unanimous or all(theirs.call.level >= Level.BACKWARD for theirs in heard.messages)
            recording.repeats = (recording.repeats * (taken == recording.messages) + 1) * bool(is_whole)
            self._stored += len(taken) - len(recording.messages)
            recording.messages = taken


def _is_backward(message: Message) -> bool:
    return message.during is Pass.BACKWARD


def _continues(last: Message, message: Message) -> bool:
    if message.model != last.model or message.after_collective:
        return False
    if last.during <= Pass.FORWARD and last.requests:
        return message.during <= Pass.FORWARD
    return _is_backward(message)
