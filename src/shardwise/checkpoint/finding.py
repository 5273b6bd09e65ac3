"""From a path and a tag to an open checkpoint."""

import os
from pathlib import Path

from shardwise.checkpoint.deepspeed import is_deepspeed_folder
from shardwise.checkpoint.deepspeed_universal import open_deepspeed
from shardwise.checkpoint.folder import LATEST, read_latest, require_plain_tag
from shardwise.checkpoint.manifest import MANIFEST, Manifest1, read_manifest, waiting_manifest
from shardwise.checkpoint.native import NativeCheckpoint
from shardwise.checkpoint.stored import Checkpoint, inside, some_of
from shardwise.checkpoint.version1 import Version1
from shardwise.checkpoint.version2 import Version2
from shardwise.errors import CheckpointError


def find_tag(root: Path, tag: str | None) -> str | None:
    """The folder to load, relative to `root`, which may be that folder itself. None if nothing has been saved."""
    if root.is_file():
        raise CheckpointError(f"{root} is a file; give the folder that the checkpoint was saved to")
    if tag is not None:
        require_plain_tag(tag, "tag")
        if not (root / tag).is_dir():
            raise CheckpointError(f"there is no {root / tag}{_alternatives(root)}")
        return tag
    tag = read_latest(root) or read_latest(root, "latest_universal")
    if tag is None:
        return "." if _is_checkpoint(root) else None
    if not inside(root, tag).is_dir():
        raise CheckpointError(f"{root / LATEST} names {tag}, which is missing{_alternatives(root)}")
    return tag


def open_folder(folder: Path, *, allow_pickle: bool = False, save_id: str | None = None) -> Checkpoint:
    """`save_id` is the save that rank 0 found. On another disk a kill may have left its manifest waiting."""
    if save_id and (folder / waiting_manifest(save_id)).exists():
        return _open_native(inside(folder, waiting_manifest(save_id)), allow_pickle=allow_pickle)
    if inside(folder, MANIFEST).exists():
        checkpoint = _open_native(folder / MANIFEST, allow_pickle=allow_pickle)
        if save_id not in (None, checkpoint.manifest.id):
            raise CheckpointError(f"{checkpoint.path} is of another save than the one that rank 0 sees")
        return checkpoint
    if is_deepspeed_folder(folder) and not save_id:
        return open_deepspeed(folder, allow_pickle=allow_pickle)
    raise CheckpointError(f"{folder / MANIFEST} is missing, and the folder holds no model states of DeepSpeed either")


def open_checkpoint(path: str | os.PathLike[str], tag: str | None = None) -> Checkpoint:
    """For one process on its own."""
    root = Path(path)
    found = find_tag(root, tag)
    if found is None:
        cause = f"has neither a `{LATEST}` file nor a {MANIFEST}" if root.exists() else "does not exist"
        raise CheckpointError(f"{root} {cause}{_alternatives(root)}")
    return open_folder(root / found)


def tags_in(root: Path) -> list[str]:
    folders = sorted(root.glob("[!.]*"), key=lambda path: (len(path.name), path.name)) if root.is_dir() else []
    return [path.name for path in folders if _is_checkpoint(path)]


def _open_native(path: Path, *, allow_pickle: bool) -> NativeCheckpoint:
    if isinstance(manifest := read_manifest(path), Manifest1):
        return Version1(path, manifest, allow_pickle=allow_pickle)
    return Version2(path, manifest, allow_pickle=allow_pickle)


def _is_checkpoint(folder: Path) -> bool:
    """Or what is left of one. A manifest with none of our files beside it is someone else's."""
    return any(folder.glob("*-rank*.safetensors")) or is_deepspeed_folder(folder)


def _alternatives(root: Path) -> str:
    tags = tags_in(root)
    return f"; the tags there are {some_of(tags[::-1])}" if tags else ""
