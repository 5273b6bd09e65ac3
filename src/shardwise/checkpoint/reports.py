"""What each rank says it has written, and the manifest that the first rank on each disk makes of that."""

import json
import zlib
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from shardwise.checkpoint.encoding import dtype_name
from shardwise.checkpoint.manifest import FILE_KINDS, BoxEntry, FileEntry, FileKind, Layout, Manifest, Run
from shardwise.checkpoint.regions import Region
from shardwise.errors import CheckpointError


def make_report(
    files: Mapping[FileKind, FileEntry],
    pieces: Iterable[tuple[str, torch.dtype, Region]],
    state: Mapping[str, Any],
    outline: Mapping[str, Any] | None,
    time: str,
) -> bytes:
    """`outline` names a rank's weights and groups. Of the ranks that have the same, only the first gives it."""
    rows = [
        (key, f"{dtype_name(dtype)} {list(region.shape)}", _box_as_text(region), region.start, region.stop)
        for key, dtype, region in pieces
    ]
    report = {"files": files, "pieces": rows, "state": state, "outline": outline, "time": time}
    return zlib.compress(json.dumps(report, separators=(",", ":")).encode())


def enter_reports(manifest: Manifest, reports: Iterable[bytes]) -> None:
    """Fill the manifest's weights, optimizer, files and tensors. One report is open at a time."""
    manifest.files = {kind: [] for kind in FILE_KINDS}
    kinds: dict[str, str] = {}
    found: dict[str, dict[str, array[int]]] = {}
    for rank, packed in enumerate(reports):
        report = json.loads(zlib.decompress(packed))
        manifest.saved_at = manifest.saved_at or report["time"]
        for kind, entries in manifest.files.items():
            entries.append(FileEntry(*report["files"][kind]) if kind in report["files"] else None)
        if report["outline"]:
            _enter_outline(manifest, report["outline"], rank * manifest.pipeline_stages // manifest.ranks)
        if manifest.optimizer:
            for name, state in report["state"].items():
                manifest.optimizer.state.setdefault(name, state)
        for key, dtype_and_shape, box, start, stop in report["pieces"]:
            if kinds.setdefault(key, dtype_and_shape) != dtype_and_shape:
                raise CheckpointError(f"ranks differ in the shape or dtype of {key}")
            if box not in (boxes := found.setdefault(key, {})):
                boxes[box] = array("q")
            boxes[box].extend((start, rank, stop - start))
    numbers: dict[object, int] = {}
    for key, boxes in found.items():
        dtype, shape = kinds[key].split(" ", 1)
        cut = shape, *((box, pieces.tobytes()) for box, pieces in sorted(boxes.items()))
        if cut not in numbers:
            numbers[cut] = len(manifest.layouts)
            manifest.layouts.append(_layout(key, json.loads(shape), boxes))
        manifest.tensors[key] = dtype, numbers[cut]
    for contradiction in manifest.contradictions():  # better now than when the checkpoint is needed
        raise CheckpointError(contradiction)


def _box_as_text(region: Region) -> str:
    box = region.box
    return json.dumps([box.dim, [(part.start, part.stop) for part in box.ranges]] if box else [None, []])


def _enter_outline(manifest: Manifest, outline: Mapping[str, Any], stage: int) -> None:
    manifest.weights |= outline["weights"]
    manifest.ties |= outline["ties"]
    manifest.excluded = list(dict.fromkeys([*manifest.excluded, *outline["excluded"]]))
    if manifest.optimizer:
        known = manifest.optimizer.groups[stage] or [[] for _ in outline["groups"]]
        manifest.optimizer.groups[stage] = [
            list(dict.fromkeys([*old, *new])) for old, new in zip(known, outline["groups"], strict=True)
        ]


def _layout(key: str, shape: list[int], boxes: Mapping[str, "array[int]"]) -> Layout:
    dims, ranges = zip(*map(json.loads, boxes), strict=True)
    if len(set(dims)) > 1:
        raise CheckpointError(f"ranks split {key} along different dimensions")
    entries = [BoxEntry(ranges=ends, runs=_runs(pieces)) for ends, pieces in zip(ranges, boxes.values(), strict=True)]
    return Layout(shape=tuple(shape), dim=dims[0], boxes=entries)


def _runs(pieces: "array[int]") -> list[Run]:
    """Shards are of one size and on evenly spaced ranks, so a few runs describe thousands."""
    runs: list[Run] = []
    for start, rank, size in sorted(zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)):
        if runs and (last := runs[-1]).size == size:
            step, rank_step = (last.step, last.rank_step) if last.pieces > 1 else (start - last.start, rank - last.rank)
            expected = last.start + last.pieces * step, last.rank + last.pieces * rank_step
            if step in (0, size) and (start, rank) == expected:
                runs[-1] = Run(last.start, size, last.pieces + 1, step, last.rank, rank_step)
                continue
        if size:
            runs.append(Run(start, size, 1, size, rank, 1))
    return runs
