"""Read format version 1, whose manifest lists every piece with its checksum."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from shardwise.checkpoint.encoding import dtype_named
from shardwise.checkpoint.manifest import Manifest1
from shardwise.checkpoint.native import FilePiece, NativeCheckpoint
from shardwise.checkpoint.stored import ListedPieces, StoredTensor
from shardwise.checkpoint.tensor_files import TensorFile


class Version1(NativeCheckpoint):
    manifest: Manifest1

    def __init__(self, path: Path, manifest: Manifest1, *, allow_pickle: bool) -> None:
        super().__init__(path, manifest, 1, allow_pickle=allow_pickle)

    def files(self) -> list[Path]:
        return [self.path.parent / name for name in self.manifest.files]

    def check_file(self, path: Path, *, contents: bool = True) -> None:
        file = self.open(path.name)
        for key, tensor in self.manifest.tensors.items() if contents else ():
            for piece in (piece for piece in tensor.pieces if piece.file == path.name):
                file.check(key, (piece.stop - piece.start) * dtype_named(tensor.dtype).itemsize, piece.crc32)

    def _open(self, path: Path) -> TensorFile:
        entry = self.manifest.files[path.name]
        return TensorFile(path, entry.size, entry.header_crc32)

    def _tensor(self, key: str) -> StoredTensor:
        entry = self.manifest.tensors[key]
        dtype = dtype_named(entry.dtype)
        pieces = [FilePiece(self, each.file, key, dtype, each.start, each.stop, each.crc32) for each in entry.pieces]
        return StoredTensor(key, tuple(entry.shape), dtype, {None: ListedPieces(pieces)})

    def _groups_by_stage(self) -> Sequence[Sequence[Sequence[str]]]:
        return [self.manifest.optimizer.groups] if self.manifest.optimizer else []

    def _record_reader(self, name: str, rank: int) -> Callable[[str], torch.Tensor]:
        return self.read
