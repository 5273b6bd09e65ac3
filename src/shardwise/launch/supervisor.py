"""Sees to it that ranks end: in good time after a signal, and promptly after a failure."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType

import psutil

from shardwise.launch.endings import Ending, forget_all, started

# torchrun sends the survivors SIGTERM, but would then wait 30 s for one that is stuck in a collective.
_SECONDS_AFTER_FAILURE = 8
_POLL_SECONDS = 0.1


class Supervisor:
    """The ranks are this process's children, and each leads a process group of its own."""

    def __init__(self, endings: Path, grace_seconds: float) -> None:
        self.killed: set[int] = set()
        self._endings = endings
        self._grace_seconds = grace_seconds
        self._signalled_at: float | None = None
        self._failed_at: float | None = None
        self._attempt_lock = threading.Lock()
        self._done = threading.Event()

    def __enter__(self) -> "Supervisor":
        self._others = set(psutil.Process().children())
        stops = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            stops.append(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._stop) for number in stops}
        self._handlers[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, self._pass_on)
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._done.set()
        if kind is not None:
            self._kill(self._living())
            self._kill_offspring()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def forget_ranks(self) -> None:
        """Call it between attempts, so that the next is not stopped for a failure in the last."""
        with self._attempt_lock:
            self._kill_offspring()
            forget_all(self._endings)
            self.killed.clear()
            self._failed_at = None

    def _kill_offspring(self) -> None:
        """What the ranks started, such as data loader workers."""
        for pid in started(self._endings):
            _signal_group(pid, signal.SIGKILL)

    def _living(self) -> set[int]:
        children = set(psutil.Process().children()) - self._others
        return {child.pid for child in children if _is_running(child)}

    def _kill(self, pids: set[int]) -> None:
        self.killed |= pids
        for pid in pids:
            _signal_group(pid, signal.SIGKILL)

    def _watch(self) -> None:
        while not self._done.wait(5 * _POLL_SECONDS):
            with self._attempt_lock:
                if self._failed_at is None:
                    self._failed_at = time.monotonic() if self._has_failure() else None
                elif time.monotonic() - self._failed_at >= _SECONDS_AFTER_FAILURE and self._signalled_at is None:
                    self._kill(self._living())

    def _has_failure(self) -> bool:
        ranks, living = started(self._endings), self._living()
        endings = {pid: Ending.read(self._endings, pid) for pid in ranks}
        return any(ending.status != 0 if ending else pid not in living for pid, ending in endings.items())

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        """To the ranks alone: it would end their data loaders' workers."""
        for pid in self._living():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _stop(self, number: int, _: FrameType | None) -> None:
        if self._signalled_at is not None:
            # One Ctrl-C can arrive twice, from the terminal and from a wrapper that passes it on.
            if number == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
                self._kill(self._living())
            return
        self._signalled_at = time.monotonic()
        for pid in self._living():
            _signal_group(pid, signal.SIGTERM if number == signal.SIGHUP else number)
        if number == signal.SIGINT:
            _say(f"\nstopping; ranks have {self._grace_seconds:g} s, or press Ctrl-C again")
        while self._living() and time.monotonic() - self._signalled_at < self._grace_seconds:
            time.sleep(_POLL_SECONDS)
        if late := self._living():
            self._kill(late)
            _say(f"killed {len(late)} rank(s) that did not stop within {self._grace_seconds:g} s")
        endings = [ending for pid in started(self._endings) if (ending := Ending.read(self._endings, pid))]
        if errors := [ending for ending in endings if ending.text and not ending.follows]:
            _say(min(errors, key=lambda ending: ending.when).text.rstrip())
        self._kill_offspring()  # now, since torchrun may go on to wait for a machine that has gone
        raise SystemExit(128 + number)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C may have ended the reader of our pipe
        print(text, file=sys.stderr)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
