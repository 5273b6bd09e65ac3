"""Hidden files and folders that are being written, and whether their writer is still at work.

That can be told only roughly where machines share a folder, so it may decide when to tidy, and never what is safe.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

_NAME = re.compile(r"\.([0-9a-f]{12})\.(partial|[0-9a-f]{8}\.lock)")
_QUIET_SECONDS = 3600


def new_id() -> str:
    return secrets.token_hex(6)  # not from `random`, whose state is part of what is saved


def scratch_path(folder: Path, work_id: str) -> Path:
    """Hidden, so that nothing takes it for a checkpoint."""
    return folder / f".{work_id}.partial"


@contextlib.contextmanager
def claimed(folder: Path, work_id: str) -> Iterator[Path]:
    """Yields the scratch path, which other processes leave alone. What is there at the end is removed."""
    lock, scratch = _own_lock(folder, work_id), scratch_path(folder, work_id)
    lock.touch()  # an object store shows a file only once it has been closed
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, lock)
        with contextlib.suppress(OSError):  # this file system has no locks
            # NFS gives an exclusive lock only on what is open for writing, and so on no folder.
            fcntl.flock(stack.enter_context(lock.open("r+b")), fcntl.LOCK_EX)
        stack.callback(_remove, scratch)
        yield scratch


def is_locked(folder: Path, work_id: str) -> bool:
    """Its writer is certainly at work."""
    return any(map(_is_held, _locks(folder, work_id)))


def may_be_running(folder: Path, work_id: str) -> bool:
    """A free lock proves an end only on the machine that took it: many mounts keep their locks to themselves."""
    if is_locked(folder, work_id):
        return True
    if _is_held(_own_lock(folder, work_id)) is False:
        return False
    scratch = scratch_path(folder, work_id)
    return any(map(_is_recent, [*_locks(folder, work_id), scratch, *scratch.glob("*")]))


def clear_abandoned(folder: Path) -> None:
    """Remove what writers that were killed have left."""
    matches = [match for name in os.listdir(folder) if (match := _NAME.fullmatch(name))]
    for match in sorted(matches, key=lambda match: match[2] != "partial"):  # a lock is the evidence, so it goes last
        with contextlib.suppress(OSError):
            if not may_be_running(folder, match[1]):
                path = folder / match[0]
                discard(path) if path.is_dir() else path.unlink()


def discard(folder: Path) -> None:
    """Where folders can be renamed, it disappears in one step, so that nobody publishes or loads half of it."""
    with claimed(folder.parent, new_id()) as doomed:
        try:
            os.replace(folder, doomed)
        except OSError:
            doomed = folder
        for path in list(doomed.glob("*.safetensors")):  # first, so that a manifest still tells what the rest is
            path.unlink(missing_ok=True)
        shutil.rmtree(doomed)


def _own_lock(folder: Path, work_id: str) -> Path:
    return folder / f".{work_id}.{zlib.crc32(socket.gethostname().encode()):08x}.lock"


def _locks(folder: Path, work_id: str) -> set[Path]:
    return {_own_lock(folder, work_id), *folder.glob(f".{work_id}.*.lock")}


def _is_held(lock: Path) -> bool | None:
    """None if there is no such lock, or no locks at all."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError) or None
    return False


def _is_recent(path: Path) -> bool:
    try:
        return time.time() - path.stat().st_mtime < _QUIET_SECONDS
    except FileNotFoundError:
        return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
