"""The folder that holds tags and `latest`, and the steps by which a save appears in it whole or not at all.

No step changes a file that a manifest refers to, and each is on the disk before the next begins.
Other jobs may be saving there too. No step relies on a lock for its safety, nor on a listing being complete.
"""

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from shardwise.checkpoint.manifest import MANIFEST, OWN_FILE, Manifest, read_manifest, waiting_manifest
from shardwise.checkpoint.scratch import (
    claimed,
    clear_abandoned,
    discard,
    is_locked,
    may_be_running,
    new_id,
    scratch_path,
)
from shardwise.checkpoint.stored import inside
from shardwise.errors import CheckpointError

LATEST = "latest"


def require_plain_tag(tag: str, source: str) -> None:
    if tag in ("", ".", "..", LATEST) or tag != tag.strip() or re.search(r"[/\\\x00-\x1f]", tag) or len(tag) > 255:
        raise CheckpointError(f"{source} is {tag[:80]!r}, but a tag must name one folder, other than 'latest'")


def read_latest(root: Path, name: str = LATEST) -> str | None:
    path = inside(root, name)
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
    try:
        _sync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some network file systems cannot
            raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file that then takes the place of `path`, in one step."""
    with claimed(path.parent, new_id()) as scratch:
        yield scratch
        _sync(scratch)
        os.replace(scratch, path)
    sync_folder(path.parent)


@contextlib.contextmanager
def staging(root: Path, save_id: str) -> Iterator[None]:
    """Make the folder that a save is written in, after clearing away those of saves that were killed."""
    make_folder(root)
    clear_abandoned(root)
    with claimed(root, save_id) as folder:
        folder.mkdir()
        _require_renaming(folder)
        yield


def has_arrived(path: Path, size: int) -> bool:
    """By opening it, which makes NFS ask the server. A listing or a `stat` may be answered from the cache."""
    try:
        with path.open("rb") as file:
            return os.fstat(file.fileno()).st_size == size
    except FileNotFoundError:
        return False


def place(root: Path, tag: str, manifest: Manifest, sizes: Mapping[str, int]) -> bool:
    """A new tag appears complete, if folders can be renamed. Otherwise the files stand beside any others in the tag.

    `sizes` are those of the files on this disk. Returns whether the manifest waits for `commit`.
    """
    staged, final = scratch_path(root, manifest.id), root / tag
    (staged / MANIFEST).write_bytes(manifest.to_bytes())
    _sync(staged / MANIFEST)
    sync_folder(staged)
    waits = final.exists() or not _rename_folder(staged, final, manifest.id)
    if waits:
        final.mkdir(exist_ok=True)
        # The manifest goes first, so that `retire_others` never sees the files of a save that it cannot stop.
        for name, new_name in {MANIFEST: waiting_manifest(manifest.id), **{name: name for name in sizes}}.items():
            shutil.move(staged / name, final / new_name, _copy)  # the tag may be a link to another disk
        sync_folder(final)
    sync_folder(root)
    for name, size in sizes.items():
        if not has_arrived(final / name, size):
            raise CheckpointError(f"{name} was lost in the move to {final}")
    return waits


def require_no_rival(root: Path, tag: str, save_id: str) -> None:
    """For disks that must agree: two saves could reach them in different orders."""
    if any(is_locked(root, other) for other in _saves_in(root / tag) - {save_id}):
        raise CheckpointError("another job is saving the same tag, and with node-local storage only one at a time can")


def retire_others(root: Path, tag: str, save_id: str) -> set[str]:
    """Call it before `commit`. Returns saves that can no longer be published, whose files may go after it."""
    ended = {other for other in _saves_in(root / tag) - {save_id} if not may_be_running(root, other)}
    for other in ended:
        (root / tag / waiting_manifest(other)).unlink(missing_ok=True)  # if it runs after all, its `commit` fails
    return ended


def commit(root: Path, tag: str, save_id: str) -> None:
    try:
        os.replace(root / tag / waiting_manifest(save_id), root / tag / MANIFEST)
    except FileNotFoundError:
        if not _holds(root / tag, save_id):  # NFS can report a rename as failed that it has carried out
            raise CheckpointError("another job took this save for abandoned, and removed it") from None
    sync_folder(root / tag)


def write_latest(root: Path, tag: str) -> None:
    with replacing(root / LATEST) as path:
        path.write_text(tag, encoding="utf-8")


def withdraw(root: Path, tag: str, save_id: str, names: Collection[str]) -> None:
    """Undo as much of `place` as was done."""
    with contextlib.suppress(OSError):
        if _holds(root / tag, save_id):
            discard(root / tag)
        elif (waiting := root / tag / waiting_manifest(save_id)).exists():
            for path in [waiting, *(root / tag / name for name in names)]:
                path.unlink(missing_ok=True)
            (root / tag).rmdir()  # only if nothing else is there


def remove_saves(folder: Path, save_ids: Collection[str]) -> None:
    """What the user has put there stays."""
    for name in os.listdir(folder):
        if OWN_FILE.fullmatch(name) and name.partition("-")[0] in save_ids:
            (folder / name).unlink(missing_ok=True)


def keep_last(root: Path, tag: str, count: int, latest: str | None) -> None:
    """Remove older tags that differ from this one only in their numbers, so that a tag such as "best" stays."""
    series = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", tag))))
    dated = []
    for path in root.iterdir():
        if path.name != tag and series.fullmatch(path.name) and not path.is_symlink():
            with contextlib.suppress(CheckpointError, OSError):  # not ours, or not known to be
                dated.append((read_manifest(path / MANIFEST).saved_at, path))
    for _, path in sorted(dated, reverse=True)[count - 1 :]:
        with contextlib.suppress(FileNotFoundError):  # another job was quicker
            # In this order, since a save writes `latest` before it ends.
            in_use = any(may_be_running(root, other) for other in _saves_in(path))
            if not in_use and path.name not in (latest, readable_latest(root)):
                discard(path)


def readable_latest(root: Path) -> str | None:
    with contextlib.suppress(CheckpointError):
        return read_latest(root)
    return None


def _saves_in(folder: Path) -> set[str]:
    return {name.partition("-")[0] for name in os.listdir(folder) if OWN_FILE.fullmatch(name)}


def _holds(folder: Path, save_id: str) -> bool:
    with contextlib.suppress(OSError, CheckpointError):
        return read_manifest(folder / MANIFEST).id == save_id
    return False


def _rename_folder(staged: Path, final: Path, save_id: str) -> bool:
    """False if another job has just made the tag, or on an object store that renames only files."""
    try:
        os.replace(staged, final)
    except OSError:
        return _holds(final, save_id)
    return True


def _require_renaming(folder: Path) -> None:
    """Found out now, and not when all has been written."""
    old, new = folder / "old", folder / "new"
    old.touch()
    new.touch()
    try:
        os.replace(new, old)
    except OSError as error:
        raise CheckpointError(
            f"its file system cannot rename one file over another ({error.strerror}), so a save cannot be published "
            "safely there; save to another disk, and copy the folder afterwards"
        ) from error
    old.unlink()


def _copy(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    _sync(Path(target))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
