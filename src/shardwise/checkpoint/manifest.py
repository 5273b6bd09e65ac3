"""The manifests of format versions 1 and 2, as docs/checkpoints.md describes them. Every later release reads both."""

import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from shardwise.checkpoint.regions import Box, shape_of
from shardwise.errors import CheckpointError

VERSION = 2
MANIFEST = "manifest.json"
OWN_FILE = re.compile(r"^[0-9a-f]{12}-(rank\d+-[a-z]+\.safetensors|manifest\.json)$")
"""Each name starts with the id of its save, so no save ever writes to a file of another."""
PER_ELEMENT = {"per_element": True}
"""Stands in the manifest for optimizer state that is cut like its parameter."""

FileName = Annotated[str, StringConstraints(pattern=OWN_FILE.pattern)]
FileKind = Literal["weights", "training"]
FILE_KINDS: tuple[FileKind, ...] = ("weights", "training")
WeightKind = Literal["trained", "frozen", "buffer"]


class Facts(BaseModel):
    """What every version has."""

    format: Literal["shardwise"] = "shardwise"
    id: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{12}$")]
    saved_at: str
    writer: str
    ranks: PositiveInt
    stage: int | None
    step: int | None
    weights: dict[str, WeightKind]
    ties: dict[str, str]
    excluded: list[str]
    records: dict[str, list[NonNegativeInt]]
    """For each rank, the first rank that had the same value."""

    def contradictions(self) -> Iterator[str]:
        yield from (f"{name} is tied to nothing" for name, target in self.ties.items() if target not in self.weights)
        yield from (f"{name} lacks a rank" for name, owners in self.records.items() if len(owners) != self.ranks)


class FileEntry1(BaseModel):
    size: NonNegativeInt
    header_crc32: int


class PieceEntry1(BaseModel):
    """The elements from `start` up to `stop` of a tensor, counted in row-major order."""

    file: FileName
    start: NonNegativeInt
    stop: NonNegativeInt
    crc32: int


class TensorEntry1(BaseModel):
    shape: list[NonNegativeInt]
    dtype: str
    pieces: list[PieceEntry1]


class OptimizerEntry1(BaseModel):
    classes: list[str]
    groups: list[list[str]]
    state: dict[str, dict[str, Any]]


class Manifest1(Facts):
    version: Literal[1]
    optimizer: OptimizerEntry1 | None
    files: dict[FileName, FileEntry1] = {}
    tensors: dict[str, TensorEntry1] = {}

    def contradictions(self) -> Iterator[str]:
        for key, tensor in self.tensors.items():
            for piece in tensor.pieces:
                if piece.file not in self.files or not piece.start <= piece.stop <= math.prod(tensor.shape):
                    yield f"a piece of {key} lies outside the tensor or its files"
        yield from (f"{name} has no tensor" for name in self.weights if weight_key(name) not in self.tensors)
        yield from super().contradictions()


class FileEntry(NamedTuple):
    size: NonNegativeInt
    header_crc32: int
    checksums_crc32: int


class Run(NamedTuple):
    """`pieces` pieces of `size` elements. Number n starts at `start + n * step`, on rank `rank + n * rank_step`."""

    start: NonNegativeInt
    size: PositiveInt
    pieces: PositiveInt
    step: NonNegativeInt
    """Either `size`, or 0 for copies."""
    rank: NonNegativeInt
    rank_step: int

    @property
    def stop(self) -> int:
        return self.start + (self.pieces - 1) * self.step + self.size


class BoxEntry(BaseModel):
    ranges: list[tuple[NonNegativeInt, NonNegativeInt]]
    runs: list[Run]


class Layout(BaseModel):
    """How tensors of one shape are cut. Without `dim` there is one box, which is the whole tensor."""

    shape: tuple[NonNegativeInt, ...]
    dim: NonNegativeInt | None
    boxes: list[BoxEntry]

    def box(self, entry: BoxEntry) -> Box | None:
        return None if self.dim is None else Box(self.dim, tuple(range(*ends) for ends in entry.ranges))

    def is_complete(self, ranks: int) -> bool:
        """Each element is in exactly one box, and in a piece of it on one of so many ranks."""
        if self.dim is None:
            tiled = len(self.boxes) == 1
        else:
            starts_and_stops = sorted(ends for entry in self.boxes for ends in entry.ranges)
            edges = [0, *(end for ends in starts_and_stops for end in ends), *self.shape[self.dim : self.dim + 1]]
            tiled = edges[::2] == edges[1::2] and edges == sorted(edges)
        return tiled and all(self._is_filled(entry, ranks) for entry in self.boxes)

    def _is_filled(self, entry: BoxEntry, ranks: int) -> bool:
        reached = 0
        for run in sorted(entry.runs):
            last_rank = run.rank + (run.pieces - 1) * run.rank_step
            if run.start > reached or run.step not in (0, run.size) or run.rank >= ranks or not 0 <= last_rank < ranks:
                return False
            reached = max(reached, run.stop)
        return reached == math.prod(shape_of(self.box(entry), self.shape))


class OptimizerEntry(BaseModel):
    classes: list[str]
    groups: list[list[list[str]]]
    """For each pipeline stage."""
    state: dict[str, dict[str, Any]]


class Manifest(Facts):
    """Version 2. It has no entry for a piece, of which a large job writes millions."""

    version: Literal[2] = 2
    pipeline_stages: PositiveInt = 1
    disks: list[NonNegativeInt] = []
    """With node-local storage, for each rank the first rank on its disk."""
    optimizer: OptimizerEntry | None = None
    files: dict[FileKind, list[FileEntry | None]] = {}
    """For each rank."""
    layouts: list[Layout] = []
    tensors: dict[str, tuple[str, NonNegativeInt]] = {}
    """The dtype, and the number of the layout."""

    def sizes(self, ranks: Iterable[int] | None = None) -> dict[str, int]:
        """Of the files of these ranks, by name."""
        return {
            file_name(self.id, rank, kind): entry.size
            for rank in (range(self.ranks) if ranks is None else ranks)
            for kind in FILE_KINDS
            if (entry := self.files[kind][rank])
        }

    def contradictions(self) -> Iterator[str]:
        if any(len(self.files.get(kind, ())) != self.ranks for kind in FILE_KINDS):
            yield "its files lack a rank"
        if len(self.disks) not in (0, self.ranks) or self.ranks % self.pipeline_stages:
            yield "its disks or pipeline stages do not fit its ranks"
        if self.optimizer and len(self.optimizer.groups) != self.pipeline_stages:
            yield "its optimizer lacks a pipeline stage"
        complete = {number for number, layout in enumerate(self.layouts) if layout.is_complete(self.ranks)}
        for key, (_, layout) in self.tensors.items():
            if layout not in complete:
                yield f"the ranks' parts of {key} do not make up the whole tensor"
        yield from (f"{name} has no tensor" for name in self.weights if weight_key(name) not in self.tensors)
        yield from super().contradictions()

    def to_bytes(self) -> bytes:
        content = self.model_dump()
        return json.dumps({**content, "crc32": _checksum(content)}, separators=(",", ":")).encode() + b"\n"


def file_name(save_id: str, rank: int, kind: FileKind) -> str:
    return f"{save_id}-rank{rank:05}-{kind}.safetensors"


def file_kind(key: str) -> FileKind:
    return "weights" if key.startswith("weights/") else "training"


def weight_key(name: str) -> str:
    return f"weights/{name}"


def gradient_key(name: str) -> str:
    return f"gradients/{name}"


def state_key(name: str, key: str) -> str:
    return f"optimizer/{name}/{key}"


def record_key(name: str, rank: int) -> str:
    return f"records/{name}/{rank}"


def waiting_manifest(save_id: str) -> str:
    """Its name in the tag's folder until it replaces the manifest before it."""
    return f"{save_id}-{MANIFEST}"


def read_manifest(path: Path) -> Manifest | Manifest1:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: it is not JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != "shardwise":
        raise CheckpointError(f"{path} is not the manifest of a Shardwise checkpoint")
    # Before anything else, since a later version may differ in everything else.
    if isinstance(content.get("version"), int) and content["version"] > VERSION:
        raise CheckpointError(
            f"{path} has format version {content['version']}, and this release reads up to {VERSION}; upgrade Shardwise"
        )
    if content.pop("crc32", None) != _checksum(content):
        raise CheckpointError(f"{path} is damaged: it does not match its checksum")
    try:
        manifest = (Manifest1 if content.get("version") == 1 else Manifest).model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise CheckpointError(f"{path} is not valid: {' '.join([*map(str, first['loc']), first['msg']])}") from None
    for contradiction in manifest.contradictions():
        raise CheckpointError(f"{path} is not valid: {contradiction}")
    return manifest


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
