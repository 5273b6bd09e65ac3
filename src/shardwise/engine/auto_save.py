"""Save every so many steps or minutes, and on a signal, after an update that all ranks agree on."""

import signal
import sys
import threading
import time
from enum import IntEnum
from types import FrameType
from typing import TYPE_CHECKING, Any

from shardwise.config.schema import AutoSave
from shardwise.errors import ConfigError

if TYPE_CHECKING:
    from shardwise.engine.engine import Engine


class _Request(IntEnum):
    NONE = 0
    SAVE = 1
    SAVE_AND_EXIT = 2


class AutoSaver:
    """Clocks and signals differ by rank, so each rank's request travels with the update's statistics."""

    def __init__(self, config: AutoSave | None) -> None:
        self._config = config
        self._signalled = self._agreed = _Request.NONE
        self._saved_at = time.monotonic()
        self._handlers: dict[int, Any] = {}
        if config and config.on_signals:
            if threading.current_thread() is not threading.main_thread():
                raise ConfigError("shardwise.auto_save.on_signals needs initialize to run on the main thread")
            numbers = (signal.SIGTERM, signal.SIGUSR1)
            self._handlers = {number: signal.signal(number, self._note_signal) for number in numbers}

    def request(self, step: int) -> int:
        """This rank's, for the update of this number."""
        if (config := self._config) is None:
            return _Request.NONE
        by_count = config.every_steps and step % config.every_steps == 0
        by_time = config.every_minutes and time.monotonic() - self._saved_at >= 60 * config.every_minutes
        return max(self._signalled, _Request.SAVE if by_count or by_time else _Request.NONE)

    def agree(self, request: int) -> None:
        self._agreed = _Request(request)

    def save_if_agreed(self, engine: "Engine") -> None:
        agreed, self._agreed = self._agreed, _Request.NONE
        if agreed and self._config:
            if self._signalled <= agreed:
                self._signalled = _Request.NONE
            engine.save_checkpoint(self._config.path)
            self._saved_at = time.monotonic()
        if agreed is _Request.SAVE_AND_EXIT:
            engine.wait_for_checkpoint()
            sys.exit(128 + signal.SIGTERM)

    def close(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            if signal.getsignal(number) == self._note_signal:
                signal.signal(number, handler)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM and self._signalled is _Request.SAVE_AND_EXIT:  # no update may ever come
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        earlier = self._handlers.get(number)
        exits = number == signal.SIGTERM and not callable(earlier)  # a script's own handler decides that itself
        self._signalled = max(self._signalled, _Request.SAVE_AND_EXIT if exits else _Request.SAVE)
        if callable(earlier):
            earlier(number, frame)
