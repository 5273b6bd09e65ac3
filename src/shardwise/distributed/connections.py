"""What all the models on one set of ranks share, and its orderly end."""

import atexit
import gc
import math
import multiprocessing.util
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from shardwise.distributed.coordinator import Coordinator, Registry
from shardwise.distributed.shared_memory import Slots
from shardwise.distributed.side_channel import SideChannel
from shardwise.distributed.stalls import Stalls
from shardwise.distributed.transports import hang_up
from shardwise.distributed.watchdog import Watchdog

STAY_SECONDS = 60
"""How long a rank that has exited stays, after the last sign that another needs it."""
_HANG_UP_SECONDS = 1.0


class Connections:
    """On gloo each purpose has a group of its own, so that an urgent message never queues behind a large one."""

    def __init__(self, count_collectives: Callable[[], int]) -> None:
        self.groups: dict[object, tuple[dist.ProcessGroup, Iterator[int]]] = {}
        """With the tags for their messages."""
        self.slots: defaultdict[dist.ProcessGroup, Slots] = defaultdict(Slots)
        self.on_gloo: list[dist.ProcessGroup] = []
        self.registry = Registry(self._hang_up, count_collectives)
        self.stalls = Stalls()
        self.channel: SideChannel | None = None
        self._at_exit: Coordinator | None = None
        self._asked_at = -math.inf

    def listen(self, group: dist.ProcessGroup, absent: Coordinator, at_exit: Coordinator) -> None:
        """Start the threads that answer for this rank. The coordinators differ in their timeouts."""
        self.channel, self._at_exit = SideChannel(group), at_exit
        self.channel.handlers["model"] = self._answer
        self.stalls.use(self.channel)
        self.registry.watchdog = Watchdog(self.channel, self.stalls, absent.stand_in, absent.keep_up)
        atexit.register(self.close)
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)  # its children skip atexit

    def close(self) -> None:
        """Stay for as long as other ranks may read weights from this one, unless it has failed."""
        at_exit, self._at_exit = self._at_exit, None
        if at_exit is None or self.channel is None or (watchdog := self.registry.watchdog) is None:
            return
        if not _is_failing() and self.registry.may_be_read and not self.registry.lost:
            gc.disable()  # the script may have dropped its model by returning
            self.stalls.report_after = float("inf")
            watchdog.later = time.monotonic() + _HANG_UP_SECONDS, _hang_up_default_group
            all_have_exited = at_exit.stay_until_all_exit()
            # During a replay, a rank reads without a round.
            while not all_have_exited and self.registry.replay.due and time.monotonic() < self._asked_at + STAY_SECONDS:
                time.sleep(_HANG_UP_SECONDS)
        elif self.registry.lock.acquire(timeout=_HANG_UP_SECONDS):
            self.registry.lock.release()
        else:  # the watchdog is in a round
            self._hang_up()
        watchdog.stop()
        self.registry.watchdog = None
        self.channel.close()

    def _answer(self, model: int, action: str, **fields: Any) -> Any:
        self._asked_at = time.monotonic()
        if action == "find" and model not in self.registry.servers:
            return None
        return self.registry.server(model).answer(action, **fields)

    def _hang_up(self) -> None:
        for group in self.on_gloo:
            hang_up(group)


def _is_failing() -> bool:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _hang_up_default_group() -> None:
    """A rank that waits for this one in the script's own collective must fail, as it would had this one ended."""
    if dist.is_initialized() and dist.group.WORLD and "gloo" in dist.get_backend_config():
        hang_up(dist.group.WORLD)
