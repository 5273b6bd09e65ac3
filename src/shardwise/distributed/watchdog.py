"""A thread that keeps a rank from waiting for ranks that are elsewhere, and says so when it must wait.

When a round that could do without them has lasted its patience, the other ranks are asked to *stand in*: if its
script has been away for as long, a rank's watchdog takes part in its place, as absent. That makes the round void on
all ranks alike, and whoever wanted weights reads them through the side channel.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from shardwise.distributed.side_channel import SideChannel
from shardwise.distributed.stalls import Stalls, main_frame

_CALM_SECONDS = 0.25
_ALERT_SECONDS = 0.005
_STAY_ALERT_SECONDS = 1.0


class Patience(NamedTuple):
    seconds: float
    only_if_blocked: bool = False
    """A rank is absent only while it is in a call of torch.distributed, and not when it is merely slow."""


@dataclass
class _Impatient:
    round_number: int
    patience: Patience
    since: float


class Watchdog:
    def __init__(
        self,
        channel: SideChannel,
        stalls: Stalls,
        stand_in: Callable[[int, Patience], bool],
        keep_up: Callable[[], None],
    ) -> None:
        """`stand_in` returns whether that round is dealt with. `keep_up` is called regularly."""
        self._keep_up = keep_up
        self._channel = channel
        self._stalls = stalls
        self._stand_in = stand_in
        self._own: _Impatient | None = None
        self._asked: dict[int, frozenset[Patience]] = {}
        self._alert_until = 0.0
        self._wake = threading.Event()
        self._stopped = False
        self.later: tuple[float, Callable[[], None]] | None = None
        """Something to do once, at a time of `time.monotonic`."""
        channel.handlers["stand_in"] = self._note_request
        self._thread = threading.Thread(target=self._run, name="shardwise-watchdog", daemon=True)
        self._thread.start()

    def round_begins(self, number: int, patience: Patience, *, after_void: bool) -> None:
        if after_void:
            self._ask_to_stand_in(number, patience)
            return
        self._own = _Impatient(number, patience, now := time.monotonic())
        if patience.seconds < 2 * _CALM_SECONDS:
            self._stay_alert(now)

    def round_ends(self) -> None:
        self._own = None

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()
        self._thread.join(5)

    def _stay_alert(self, now: float) -> None:
        was_calm, self._alert_until = now > self._alert_until, now + _STAY_ALERT_SECONDS
        if was_calm:
            self._wake.set()

    def _ask_to_stand_in(self, number: int, patience: Patience) -> None:
        for peer in self._channel.peers:
            self._channel.tell(peer, "stand_in", has_heard=True, number=number, patience=patience)

    def _note_request(self, number: int, patience: tuple[float, bool]) -> None:
        self._asked[number] = self._asked.get(number, frozenset()) | {Patience(*patience)}
        self._wake.set()

    def _run(self) -> None:
        asked_for = -1
        while not self._stopped:
            self._wake.wait(_ALERT_SECONDS if self._asked or time.monotonic() < self._alert_until else _CALM_SECONDS)
            self._wake.clear()
            now, own = time.monotonic(), self._own
            if own and own.round_number != asked_for and now - own.since >= own.patience.seconds:
                self._ask_to_stand_in(asked_for := own.round_number, own.patience)
            self._keep_up()
            for number, patiences in sorted(self._asked.copy().items()):
                if any(self._stand_in(number, patience) for patience in patiences):
                    self._asked.pop(number)
            if self.later and now >= self.later[0]:
                action, self.later = self.later[1], None
                action()
            self._stalls.report_if_due()


def is_blocked() -> bool:
    """Whether the script is inside a call of torch.distributed."""
    frame = main_frame()
    return frame is not None and frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
