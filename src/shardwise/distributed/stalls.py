"""Find out which ranks a long wait is for, and where they are."""

import json
import logging
import sys
import threading
import time
import traceback
from collections import defaultdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwise.distributed.side_channel import SideChannel

logger = logging.getLogger(__name__)

REPORT_AFTER_SECONDS = 60.0
_ANSWER_SECONDS = 3.0
_STACK_CHARACTERS = 3500
_STACKS_SHOWN = 8


class Stalls:
    """As a context manager, it marks a wait for other ranks."""

    def __init__(self) -> None:
        self.report_after = REPORT_AFTER_SECONDS
        self._channel: SideChannel | None = None
        self._since: float | None = None
        self._reported: float | None = None
        self._answers: dict[int, str | None] = {}
        self._answered = threading.Condition()
        self._asking = threading.Lock()

    def use(self, channel: "SideChannel") -> None:
        self._channel = channel
        channel.handlers.update(where=self._tell_where, here=self._note_where)

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._since = None

    def report_if_due(self) -> None:
        """Once for each wait, and only on the first of the ranks that wait."""
        since = self._since
        if self._channel and since and since != self._reported and time.monotonic() - since >= self.report_after:
            self._reported, stacks = since, self._stacks()
            if self._since == since and all(stacks[peer] for peer in range(self._channel.index)):
                logger.warning("ranks have waited %g s for others.\n%s", self.report_after, self._describe(stacks))

    def describe(self) -> str:
        """The ranks that are not waiting too, each with its Python stack."""
        return self._describe(self._stacks()) if self._channel else ""

    def _describe(self, stacks: dict[int, str | None]) -> str:
        assert self._channel
        ranks = defaultdict(list)
        for peer, stack in stacks.items():
            if stack:
                ranks[stack].append(str(self._channel.ranks[peer]))
        lines = [f"Missing: rank{'s' * (len(who) > 1)} {', '.join(who)}, {stack}" for stack, who in ranks.items()]
        more = [f"And ranks at {len(lines) - _STACKS_SHOWN} other places."] * (len(lines) > _STACKS_SHOWN)
        return "\n".join([*lines[:_STACKS_SHOWN], *more]) or "No rank is missing, so the network is slow or cut."

    def _stacks(self) -> dict[int, str | None]:
        assert self._channel
        peers = self._channel.peers
        with self._asking:
            self._answers.clear()
            for peer in peers:
                self._channel.tell(peer, "where", asker=self._channel.index)
            with self._answered:
                self._answered.wait_for(lambda: len(self._answers) == len(peers), _ANSWER_SECONDS)
                return {peer: self._answers.get(peer, "not answering: stopped, ended or cut off") for peer in peers}

    def _tell_where(self, asker: int) -> None:
        assert self._channel
        stack = None if self._since is not None or self._asking.locked() else "at\n" + _own_stack()
        self._channel.tell(asker, "here", peer=self._channel.index, stack=stack)

    def _note_where(self, peer: int, stack: str | None) -> None:
        with self._answered:
            self._answers[peer] = stack
            self._answered.notify()


def main_frame() -> Any:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _own_stack() -> str:
    """That of the main thread, and of autograd's if it is in Python. The outer frames are dropped if it is long."""
    ours = {thread.ident for thread in threading.enumerate()}
    frames = [main_frame(), *(frame for ident, frame in sys._current_frames().items() if ident not in ours)]
    entries = [entry for frame in frames if frame for entry in traceback.format_stack(frame)]
    while len(json.dumps("".join(entries))) > _STACK_CHARACTERS:
        del entries[0]
    return "".join(entries).rstrip()
