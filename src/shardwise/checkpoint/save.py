"""Save a checkpoint: every rank writes its share, and it is published only when all have."""

import contextlib
import functools
import importlib.metadata
import json
import logging
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint import folder
from shardwise.checkpoint.collective import on_all_ranks, share_bytes
from shardwise.checkpoint.encoding import dtype_name
from shardwise.checkpoint.manifest import FILE_KINDS, FileEntry, Manifest, OptimizerEntry, file_kind, file_name
from shardwise.checkpoint.reports import enter_reports, make_report
from shardwise.checkpoint.scratch import new_id, scratch_path
from shardwise.checkpoint.snapshot import Snapshot
from shardwise.checkpoint.tensor_files import write_tensors
from shardwise.checkpoint.training_state import TrainingState
from shardwise.distributed.coordinator import Coordinator, describe_by_rank, digest
from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.startup import local_rank
from shardwise.errors import CheckpointError, RankMismatchError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SaveOptions:
    save_latest: bool = True
    exclude_frozen: bool = False
    node_local: bool = False
    background: bool = False
    keep_last: int | None = None


class Saver:
    """Runs one save at a time."""

    def __init__(self, ranks: Sequence[int], timeout: timedelta = timedelta(minutes=30)) -> None:
        # Connections of its own, since the training thread goes on using the model's.
        self._background_groups = ProcessGroups(ranks, torch.device("cpu"), timeout, private=True)
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def connect(self) -> Coordinator:
        """Best done at start-up: a rank that dies while the others are connecting is missed only after the timeout."""
        return self._background_groups.coordinator()

    def save(
        self,
        training: TrainingState,
        root: str | os.PathLike[str],
        tag: str,
        options: SaveOptions,
        client_state: Mapping[str, Any] | None,
        records: Mapping[str, Any],
        *,
        stage: int | None = None,
        step: int | None = None,
        with_gradients: Collection[str] = (),
    ) -> None:
        """All ranks must be past a barrier."""
        self.wait()
        coordinator, failure = training.job, f"nothing was saved to {root}"

        def introduce() -> list[Any]:
            if not os.fspath(root):
                raise CheckpointError("the name of the folder is empty")
            if not isinstance(client_state, Mapping | None):
                raise CheckpointError(f"client_state must be a dict, not a {type(client_state).__name__}")
            folder.require_plain_tag(tag, "tag")
            call = f"tag {tag!r} with {options}{' and no optimizer' * (training.optimizer is None)}"
            return [call, tag, str(training.group_order()), new_id(), coordinator.rank - local_rank()]

        calls, tags, orders, ids, nodes = zip(*on_all_ranks(coordinator, failure, introduce), strict=True)
        # The manifest has one order of groups for a stage, and each rank's options are stored in its own order.
        stage_size = coordinator.size // training.stages
        if len(set(calls)) > 1 or any(order != orders[rank - rank % stage_size] for rank, order in enumerate(orders)):
            described = [f"{call} and optimizer groups from {order}" for call, order in zip(calls, orders, strict=True)]
            differing = tags if len(set(tags)) > 1 else described
            raise RankMismatchError(f"all ranks must save alike, but {describe_by_rank(differing, 'saving')}")
        here = nodes[coordinator.rank]
        neighbours = {rank for rank, node in enumerate(nodes) if node == here or not options.node_local}
        snapshot = Snapshot(training, neighbours)

        def collect() -> list[Any]:
            digests = snapshot.encode_records({**records, "client_state": dict(client_state or {}) or None})
            training.sharded.adopt_edits()
            snapshot.add_parameters(exclude_frozen=options.exclude_frozen, with_gradients=with_gradients)
            snapshot.add_buffers()
            return [digests, digest([coordinator.rank // stage_size, snapshot.outline()])]

        barrier = functools.partial(training.sharded.barrier, "save_checkpoint")
        digests, outlines = zip(*on_all_ranks(coordinator, failure, collect, barrier), strict=True)
        firsts: dict[int, int] = {}
        manifest = Manifest(
            id=ids[0],
            saved_at="",
            writer=f"shardwise {_version()}",
            ranks=coordinator.size,
            stage=stage,
            step=step,
            pipeline_stages=training.stages,
            disks=[firsts.setdefault(node, rank) for rank, node in enumerate(nodes)] if options.node_local else [],
            weights={},
            ties={},
            excluded=[],
            optimizer=_optimizer_entry(training),
            records=snapshot.add_records(list(digests)),
        )
        outline = snapshot.outline() if outlines.index(outlines[coordinator.rank]) == coordinator.rank else None
        job = _Job(Path(root).absolute(), tag, options, manifest, snapshot, outline, neighbours)
        if not options.background:
            job.run(coordinator)
            return
        on_all_ranks(coordinator, failure, snapshot.copy)
        # Not a daemon, so that the interpreter waits for it at exit.
        arguments = (job, self.connect())
        self._thread = threading.Thread(target=self._run_aside, args=arguments, name="shardwise-save", daemon=False)
        self._thread.start()

    def wait(self) -> None:
        """Until a background save is on the disk. Raises what it failed with, once."""
        if self._thread:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
        if failure:
            raise failure

    def _run_aside(self, job: "_Job", coordinator: Coordinator) -> None:
        try:
            job.run(coordinator)
        except Exception as error:
            logger.error("the background save of %s failed: %s", job.tag, error)
            self._failure = error


@dataclass
class _Job:
    root: Path
    tag: str
    options: SaveOptions
    manifest: Manifest
    snapshot: Snapshot
    outline: dict[str, Any] | None
    neighbours: set[int]

    def run(self, coordinator: Coordinator) -> None:
        root, tag, save_id = self.root, self.tag, self.manifest.id
        leads = coordinator.rank == min(self.neighbours)
        waits, retired, report = False, set[str](), b""

        def step(action: Callable[[], Any], *, here: bool = True, outcome: str = "was not saved") -> list[Any]:
            return on_all_ranks(coordinator, f"{root / tag} {outcome}", action if here else lambda: None)

        def write() -> None:
            nonlocal report
            report = self._write(coordinator.rank)

        def place() -> None:
            nonlocal waits
            waits = self._place(reports)

        def commit() -> str | None:
            if waits:
                retired.update(folder.retire_others(root, tag, save_id))
                folder.commit(root, tag, save_id)
            if self.options.save_latest:
                folder.write_latest(root, tag)
            return folder.readable_latest(root)

        def finish(latest: str | None) -> None:
            if coordinator.rank:
                commit()
            self._tidy(retired, latest)
            stack.close()  # before any rank goes on, to copy the folder perhaps

        with contextlib.ExitStack() as stack:
            try:
                step(lambda: stack.enter_context(folder.staging(root, save_id)), here=leads)
                step(write)
                reports = share_bytes(coordinator, report)
                step(place, here=leads)
            except CheckpointError:
                if leads:
                    names = [file_name(save_id, rank, kind) for rank in self.neighbours for kind in FILE_KINDS]
                    folder.withdraw(root, tag, save_id, names)
                # After any other error, only the leader knows that it is not publishing these files.
                shutil.rmtree(scratch_path(root, save_id), ignore_errors=True)
                raise
            # Loading goes by what rank 0 sees. So that changes only when every disk is ready, and before any is tidied.
            latest = step(commit, here=coordinator.rank == 0, outcome="was written, but not published")[0]
            step(functools.partial(finish, latest), here=leads, outcome="was published, but not on every machine")

    def _write(self, rank: int) -> bytes:
        staged = scratch_path(self.root, self.manifest.id)
        staged.mkdir(parents=True, exist_ok=True)  # if the disk is not shared after all, `_place` says so
        shares, self.snapshot.shares = self.snapshot.shares, []
        pieces = [(share.pending.key, share.pending.dtype, share.region) for share in shares]
        # Each rank has records of its own, which would swell the manifest. Their file describes them.
        records = {key: [dtype_name(dtype), part.shape] for key, dtype, part in pieces if key.startswith("records/")}
        files = {}
        for kind in FILE_KINDS:
            if members := [share.pending for share in shares if file_kind(share.pending.key) == kind]:
                name = file_name(self.manifest.id, rank, kind)
                metadata = {"records": json.dumps(records, separators=(",", ":"))} if kind == "training" else {}
                try:
                    written = write_tensors(staged / name, members, metadata, checksummed=True)
                except OSError as error:
                    raise CheckpointError(f"{name} cannot be written: {error.strerror or error}") from error
                files[kind] = FileEntry(written.size, written.header_crc32, written.checksums_crc32)
        now = datetime.now(timezone.utc).isoformat(timespec="microseconds")
        listed = [piece for piece in pieces if piece[0] not in records]
        return make_report(files, listed, self.snapshot.state, self.outline, now)

    def _place(self, reports: Iterable[bytes]) -> bool:
        manifest, staged = self.manifest, scratch_path(self.root, self.manifest.id)
        enter_reports(manifest, reports)
        for rank in sorted(self.neighbours):
            if not all(folder.has_arrived(staged / name, size) for name, size in manifest.sizes([rank]).items()):
                raise CheckpointError(
                    f"the files of rank {rank} did not arrive there; give all ranks the same folder, "
                    "or set checkpoint.use_node_local_storage if each machine has a disk of its own"
                )
        waits = folder.place(self.root, self.tag, manifest, manifest.sizes(self.neighbours))
        if len(self.neighbours) < manifest.ranks:
            folder.require_no_rival(self.root, self.tag, manifest.id)
        return waits

    def _tidy(self, retired: set[str], latest: str | None) -> None:
        try:
            folder.remove_saves(self.root / self.tag, retired)
            if self.options.keep_last:
                folder.keep_last(self.root, self.tag, self.options.keep_last, latest)
        except OSError as error:  # the save itself stands
            logger.warning("older checkpoints in %s could not be removed: %s", self.root, error)


def _optimizer_entry(training: TrainingState) -> OptimizerEntry | None:
    if training.optimizer is None:
        return None
    return OptimizerEntry(classes=training.optimizer_classes(), groups=[[] for _ in range(training.stages)], state={})


def _version() -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("shardwise")
    return "(not installed)"
