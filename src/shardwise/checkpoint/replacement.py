"""Start a load again if another job replaces the checkpoint, and so removes its files, while they are being read."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from shardwise.checkpoint.folder import read_latest
from shardwise.checkpoint.manifest import MANIFEST
from shardwise.checkpoint.stored import inside
from shardwise.checkpoint.training_state import TrainingState
from shardwise.errors import CheckpointError

_ATTEMPTS = 10

P = ParamSpec("P")
T = TypeVar("T")
Load = Callable[Concatenate[TrainingState, str | os.PathLike[str], str | None, P], T]


def again_if_replaced(load: Load[P, T]) -> Load[P, T]:
    """`load` must raise `CheckpointError` on all ranks or on none."""

    @functools.wraps(load)
    def attempt(
        training: TrainingState, root: str | os.PathLike[str], tag: str | None, /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        coordinator = training.job

        def look() -> list[str | bytes]:
            return _published(Path(root), tag) if coordinator.rank == 0 else []

        earlier: list[str] = []
        while True:
            before = look()
            try:
                return load(training, root, tag, *args, **kwargs)
            except CheckpointError as error:
                replaced = coordinator.share_json(look() != before)[0]
                if replaced and len(earlier) + 1 < _ATTEMPTS:
                    earlier.append(str(error).partition(": ")[0])
                    continue
                if not earlier:
                    raise
                # One of those attempts may have changed the model.
                history = "; ".join(dict.fromkeys(earlier))
                raise CheckpointError(
                    f"{error}. Another job replaced the checkpoint during {len(earlier)} earlier attempt(s): {history}"
                ) from error

    return attempt


def _published(root: Path, tag: str | None) -> list[str | bytes]:
    """The tag and its manifest, as far as they can be read. Each save changes them."""
    seen: list[str | bytes] = []
    with contextlib.suppress(CheckpointError, OSError):
        tag = tag or read_latest(root) or "."
        seen.append(tag)
        seen.append(inside(root / tag, MANIFEST).read_bytes())
    return seen
