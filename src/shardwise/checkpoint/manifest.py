"""The manifest of format version 1, as docs/checkpoints.md describes it. Every later release has to read it."""

import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from shardwise.errors import CheckpointError

VERSION = 1
MANIFEST = "manifest.json"
OWN_FILE = re.compile(r"^[0-9a-f]{12}-(rank\d+-[a-z]+\.safetensors|manifest\.json)$")
"""Each name starts with the id of its save, so no save ever writes to a file of another."""

FileName = Annotated[str, StringConstraints(pattern=OWN_FILE.pattern)]


class FileEntry(BaseModel):
    size: NonNegativeInt
    header_crc32: int


class PieceEntry(BaseModel):
    """The elements from `start` up to `stop` of a tensor, counted in row-major order."""

    file: FileName
    start: NonNegativeInt
    stop: NonNegativeInt
    crc32: int


class TensorEntry(BaseModel):
    shape: list[NonNegativeInt]
    dtype: str
    pieces: list[PieceEntry]


class OptimizerEntry(BaseModel):
    classes: list[str]
    groups: list[list[str]]
    state: dict[str, dict[str, Any]]


class Manifest(BaseModel):
    format: Literal["shardwise"] = "shardwise"
    version: Literal[1] = 1
    id: str
    saved_at: str
    writer: str
    ranks: PositiveInt
    stage: int | None
    step: int | None
    weights: dict[str, Literal["trained", "frozen", "buffer"]]
    ties: dict[str, str]
    excluded: list[str]
    optimizer: OptimizerEntry | None
    records: dict[str, list[NonNegativeInt]]
    """For each rank, the rank under which its value is stored."""
    files: dict[FileName, FileEntry] = {}
    tensors: dict[str, TensorEntry] = {}

    def contradictions(self) -> Iterator[str]:
        for key, tensor in self.tensors.items():
            for piece in tensor.pieces:
                if piece.file not in self.files or not piece.start <= piece.stop <= math.prod(tensor.shape):
                    yield f"a piece of {key} lies outside the tensor or its files"
        yield from (f"{name} has no tensor" for name in self.weights if weight_key(name) not in self.tensors)
        yield from (f"{name} is tied to nothing" for name, target in self.ties.items() if target not in self.weights)
        yield from (f"{name} lacks a rank" for name, owners in self.records.items() if len(owners) != self.ranks)

    def to_bytes(self) -> bytes:
        content = self.model_dump()
        return json.dumps({**content, "crc32": _checksum(content)}, separators=(",", ":")).encode() + b"\n"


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


def read_manifest(path: Path) -> Manifest:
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
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise CheckpointError(f"{path} is not valid: {' '.join([*map(str, first['loc']), first['msg']])}") from None
    for contradiction in manifest.contradictions():
        raise CheckpointError(f"{path} is not valid: {contradiction}")
    return manifest


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
