"""Load a checkpoint: every rank checks all that it will read, and only then does any of them change anything."""

import functools
import json
import logging
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.collective import on_all_ranks, share_bytes
from shardwise.checkpoint.finding import find_tag, open_folder, tags_in
from shardwise.checkpoint.load_model import Change, call_custom_loader, plan_model, run_load_hooks
from shardwise.checkpoint.load_optimizer import plan_optimizer
from shardwise.checkpoint.native import NativeCheckpoint
from shardwise.checkpoint.random_state import fingerprints, generators
from shardwise.checkpoint.replacement import again_if_replaced
from shardwise.checkpoint.stored import Checkpoint, some_of
from shardwise.checkpoint.training_state import TrainingState
from shardwise.distributed.coordinator import describe_by_rank, digest
from shardwise.errors import RankMismatchError, UsageError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    optimizer: bool = True
    scheduler: bool = True
    progress: bool = True
    """Counters, random state and the position in the data."""
    allow_pickle: bool = False


@again_if_replaced
def load(
    training: TrainingState,
    root: str | os.PathLike[str],
    tag: str | None,
    options: LoadOptions,
    plan_more: Callable[[Checkpoint, int], Sequence[Change]] | None = None,
    custom_load_fn: Callable[..., Any] | None = None,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    """All ranks must be past a barrier. `plan_more` gets the checkpoint, and the rank whose records to take."""
    sharded, root = training.sharded, Path(root)
    coordinator, failure = training.job, f"nothing was loaded from {root}"
    if sharded.scheduler.has_pins:
        raise UsageError("a checkpoint cannot be loaded while weights are held whole, by GatheredParameters or unshard")
    opened: list[Checkpoint] = []

    def choose() -> list[str | None]:
        call = f"tag {tag!r} with {options}{' and custom_load_fn' * bool(custom_load_fn)}"
        found = find_tag(root, tag) if coordinator.rank == 0 else None
        if found is None:
            return [call, None, None]
        opened.append(open_folder(root / found, allow_pickle=options.allow_pickle))
        return [call, found, opened[0].manifest.id if isinstance(opened[0], NativeCheckpoint) else None]

    calls, (found, *_), (save_id, *_) = zip(*on_all_ranks(coordinator, failure, choose), strict=True)
    if len(set(calls)) > 1:
        raise RankMismatchError(f"all ranks must load alike, but {describe_by_rank(calls, 'loading')}")
    if found is None:
        if coordinator.rank == 0:
            others = f"; pass a tag to load one of {some_of(tags[::-1])}" if (tags := tags_in(root)) else ""
            logger.warning("%s has no `latest` file, so nothing was loaded%s", root, others)
        return None, None

    streams = coordinator.share_json(fingerprints(sharded))
    names = _names_in_job(training)
    changes: list[Change] = []
    client_state: dict[str, Any] = {}

    def plan() -> None:
        if not opened:
            opened.append(open_folder(root / found, allow_pickle=options.allow_pickle, save_id=save_id))
        checkpoint = opened[0]
        if not checkpoint.checks_pieces:
            for path in checkpoint.files()[coordinator.rank :: coordinator.size]:
                checkpoint.check_file(path)
        rank = coordinator.rank if training.is_arranged_like(checkpoint) else 0
        changes.extend(
            plan_model(training, checkpoint, rank, names, strict=options.strict, custom=bool(custom_load_fn))
        )
        changes.extend(plan_optimizer(training, checkpoint, rank, state=options.optimizer, scheduler=options.scheduler))
        changes.extend(plan_more(checkpoint, rank) if plan_more else ())
        changes.extend(_plan_random_state(checkpoint, training, streams) if options.progress else ())
        client_state.update(checkpoint.record("client_state", rank) or {})

    @torch.no_grad()
    def apply() -> None:
        for change in changes:
            change()

    on_all_ranks(coordinator, failure, plan)
    sharded.adopt_edits()
    if custom_load_fn:
        call_custom_loader(training, opened[0], custom_load_fn)
    barrier = functools.partial(sharded.barrier, "load_checkpoint")
    on_all_ranks(
        coordinator, f"loading {root / found} stopped half way, so the model is in no fit state", apply, barrier
    )
    with sharded.edits.changing():
        sharded.barrier("the end of load_checkpoint")
        training.finish_loading()
    if not custom_load_fn:
        run_load_hooks(training)
    sharded.refresh_escaped_views()
    return str(opened[0].path), client_state


def _names_in_job(training: TrainingState) -> set[str]:
    """The state dict keys of all ranks, which differ by pipeline stage and where each rank has its own experts."""
    own, job = [*training.parameters, *training.buffers, *training.extras], training.job
    digests = job.share_json(digest(own))
    if len(set(digests)) == 1:
        return set(own)
    is_first = digests.index(digests[job.rank]) == job.rank
    lists = share_bytes(job, zlib.compress(json.dumps(own).encode()) if is_first else b"")
    return {name for packed in lists if packed for name in json.loads(zlib.decompress(packed))}


def _plan_random_state(
    checkpoint: Checkpoint, training: TrainingState, streams: list[dict[str, str]]
) -> Iterator[Change]:
    """A new rank joins a stream that all ranks shared. Otherwise it keeps its own, and repeats no other's dropout."""
    rank = training.job.rank
    for name, (_, set_state) in generators(training.sharded).items():
        if rank < checkpoint.ranks:
            state = checkpoint.record(name, rank)
        else:
            # One rank alone does not show how the script seeds several.
            shared = (
                checkpoint.is_uniform(name)
                if checkpoint.ranks > 1
                else all(s[name] == streams[0][name] for s in streams)
            )
            state = checkpoint.record(name, 0) if shared else None
        if state is not None:
            yield functools.partial(set_state, state)
