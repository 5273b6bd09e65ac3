"""Keep gloo's threads from interrupting the ranks that they work for, and from aborting them at exit."""

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_TASKS = Path("/proc/self/task")
_LONGEST_WAIT_SECONDS = 5.0
_BLIND_WAIT_SECONDS = 0.2


@functools.cache
def let_workers_finish_at_exit() -> None:
    """A worker frees a collective's tensors after its caller has gone on, and needs the GIL for that.

    If Python has begun to shut down by then, the process aborts.
    """
    atexit.register(_wait_for_workers)


def _wait_for_workers() -> None:
    """They cannot be joined, but Linux shows when all sleep. One that waits for the GIL wakes as this lets go of it."""
    if not _TASKS.is_dir():
        time.sleep(_BLIND_WAIT_SECONDS)
        return
    deadline, calm = time.monotonic() + _LONGEST_WAIT_SECONDS, 0
    while calm < 2 and time.monotonic() < deadline:
        time.sleep(0.001)
        calm = 0 if any(map(_is_busy_worker, _TASKS.iterdir())) else calm + 1


def _is_busy_worker(task: Path) -> bool:
    with contextlib.suppress(OSError):
        name, _, fields = (task / "stat").read_text().partition("(")[2].rpartition(") ")
        return "gloo" in name and not fields.startswith("S")
    return False


@contextlib.contextmanager
def patient_network_threads() -> Iterator[None]:
    """Applies to the threads that gloo starts inside the block, and to no other.

    Woken by a message, such a thread would take the core from a sender that holds the connection's lock, and then
    spin on that lock for the rest of its time slice. Batch threads get the same share of a core, but wait their turn.
    torch 2.11 does not name these threads, so there they are left as they are.
    """
    if sys.platform != "linux" or not _TASKS.is_dir():
        yield
        return
    before = set(_TASKS.iterdir())
    yield
    for task in set(_TASKS.iterdir()) - before:
        with contextlib.suppress(OSError):  # the thread has ended, or a sandbox forbids this
            if (task / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))
