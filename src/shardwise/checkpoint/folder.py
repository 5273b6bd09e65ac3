"""The folder that holds tags and `latest`, and the steps by which a save appears in it whole or not at all.

No step changes a file that a manifest refers to, and each is on the disk before the next begins.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from shardwise.checkpoint.manifest import MANIFEST, OWN_FILE, Manifest, read_manifest, waiting_manifest
from shardwise.checkpoint.stored import inside
from shardwise.errors import CheckpointError

LATEST = "latest"
_SCRATCH = re.compile(r"\.[0-9a-f]{12}\.partial")


def new_id() -> str:
    return secrets.token_hex(6)  # not from `random`, whose state is part of what is saved


def scratch_path(folder: Path, save_id: str) -> Path:
    """Hidden, so that nothing takes it for a checkpoint."""
    return folder / f".{save_id}.partial"


def require_plain_tag(tag: str, source: str) -> None:
    if tag in ("", ".", "..", LATEST) or tag != tag.strip() or re.search(r"[/\\\x00-\x1f]", tag) or len(tag) > 255:
        raise CheckpointError(f"{source} is {tag[:80]!r}, but a tag must name one folder, other than 'latest'")


def read_latest(root: Path) -> str | None:
    path = inside(root, LATEST)
    if not path.is_file():
        return None
    content = path.read_bytes()
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"  # PowerShell's `>` writes both
    tag = content.decode(encoding, errors="replace").strip().removesuffix("/")
    require_plain_tag(tag, f"the content of {path}")
    return tag


def make_folder(folder: Path) -> None:
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    with _opened(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some network file systems cannot
                raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file that then takes the place of `path`, in one step."""
    scratch = scratch_path(path.parent, new_id())
    try:
        scratch.touch()
        with _locked(scratch) as descriptor:
            yield scratch
            os.fsync(descriptor)
            os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)
    sync_folder(path.parent)


@contextlib.contextmanager
def staging(root: Path, save_id: str) -> Iterator[None]:
    """Make the folder that a save is written in, after clearing away those of saves that were killed."""
    make_folder(root)
    for path in root.iterdir():
        if _SCRATCH.fullmatch(path.name):
            with contextlib.suppress(OSError), _locked(path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    folder = scratch_path(root, save_id)
    folder.mkdir()
    with _locked(folder):
        yield


def place(root: Path, tag: str, manifest: Manifest) -> None:
    """A new tag appears complete. In one that exists, the new files stand beside the old until `commit`."""
    staged, final = scratch_path(root, manifest.id), root / tag
    is_new = not final.exists()
    with replacing(staged / (MANIFEST if is_new else waiting_manifest(manifest.id))) as path:
        path.write_bytes(manifest.to_bytes())
    if is_new:
        os.replace(staged, final)
    else:
        for path in sorted(staged.iterdir()):
            shutil.move(path, final / path.name)  # the tag may be a link to another disk
        sync_folder(final)
    sync_folder(root)


def commit(root: Path, tag: str, save_id: str, *, save_latest: bool) -> None:
    waiting = root / tag / waiting_manifest(save_id)
    if waiting.exists():
        os.replace(waiting, root / tag / MANIFEST)
        sync_folder(root / tag)
    if save_latest:
        with replacing(root / LATEST) as path:
            path.write_text(tag, encoding="utf-8")


def withdraw(root: Path, tag: str, save_id: str) -> None:
    """Undo as much of `place` as was done."""
    with contextlib.suppress(OSError, CheckpointError):
        if (root / tag / MANIFEST).exists() and read_manifest(root / tag / MANIFEST).id == save_id:
            os.replace(root / tag, scratch_path(root, save_id))
        for path in list((root / tag).glob(f"{save_id}-*")):
            path.unlink()


def remove_other_saves(folder: Path, save_id: str) -> None:
    """What the user has put there stays."""
    for path in list(folder.iterdir()):
        if OWN_FILE.fullmatch(path.name) and not path.name.startswith(save_id):
            path.unlink()


def keep_last(root: Path, tag: str, count: int, latest: str | None) -> None:
    """Remove older tags that differ from this one only in their numbers, so that a tag such as "best" stays."""
    series = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", tag))))
    dated = []
    for path in root.iterdir():
        if path.name != tag and series.fullmatch(path.name) and not path.is_symlink():
            with contextlib.suppress(CheckpointError, OSError):  # not ours, or not known to be
                dated.append((read_manifest(path / MANIFEST).saved_at, path))
    for _, path in sorted(dated, reverse=True)[count - 1 :]:
        if path.name != latest:
            doomed = scratch_path(root, new_id())
            os.replace(path, doomed)
            shutil.rmtree(doomed)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    """Raises if a save that is still running holds the lock."""
    with _opened(path) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # this file system has no locks
        yield descriptor
