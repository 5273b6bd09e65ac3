"""Keep the network threads of our own gloo groups from interrupting the ranks that they work for."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_TASKS = Path("/proc/self/task")


@contextlib.contextmanager
def patient_network_threads() -> Iterator[None]:
    """Applies to the threads that gloo starts inside the block, and to no other.

    Woken by a message, such a thread would take the core from a sender that holds the connection's lock, and then
    spin on that lock for the rest of its time slice. Batch threads get the same share of a core, but wait their turn.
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
