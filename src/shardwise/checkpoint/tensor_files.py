"""Safetensors files, a tensor at a time. The library writes only whole files from memory, and has no checksums."""

import ctypes
import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from shardwise.errors import CheckpointError
from shardwise.offload.disk import evict

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
}
_CHECKSUMS = "crc32"
_CHUNK_BYTES = 1 << 20  # stays in cache between the checksum and the copy


@dataclass(frozen=True)
class Pending:
    """A tensor that is fetched only when its turn comes."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Written:
    size: int
    header_crc32: int
    checksums_crc32: int


def has_safetensors_code(dtype: torch.dtype) -> bool:
    return dtype in _CODES


def dense_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Of a dense CPU tensor, which must outlive it. Going through NumPy would forbid resizing the tensor later."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def write_tensors(
    path: Path, tensors: Iterable[Pending], metadata: Mapping[str, str] | None = None, *, checksummed: bool = False
) -> Written:
    """The file is on the disk when this returns. A dtype that the format lacks is written as bytes.

    If `checksummed`, a last tensor holds the checksums of the others.
    """
    ordered = sorted(tensors, key=lambda pending: -pending.dtype.itemsize)  # which aligns every tensor
    table: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for pending in ordered:
        code, shape = (_CODES[pending.dtype], pending.shape) if pending.dtype in _CODES else ("U8", (pending.nbytes,))
        table[pending.key] = {"dtype": code, "shape": shape, "data_offsets": [end, end + pending.nbytes]}
        end += pending.nbytes
    if checksummed:
        table[_CHECKSUMS] = {"dtype": "U8", "shape": [4 * len(ordered)], "data_offsets": [end, end + 4 * len(ordered)]}
        end += 4 * len(ordered)
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    checksums = bytearray()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for pending in ordered:
            tensor = dense_on_cpu(source := pending.fetch())
            assert (tensor.dtype, tensor.nbytes) == (pending.dtype, pending.nbytes), pending.key
            memory, checksum = memory_of(tensor), 0
            for start in range(0, len(memory), _CHUNK_BYTES):
                checksum = zlib.crc32(memory[start : start + _CHUNK_BYTES], checksum)
                file.write(memory[start : start + _CHUNK_BYTES])
            checksums += checksum.to_bytes(4, "little")
            evict(source)
            del memory, tensor, source  # before the next is fetched
        if checksummed:
            file.write(checksums)
        file.flush()
        os.fsync(file.fileno())
    return Written(8 + len(header) + end, zlib.crc32(header), zlib.crc32(checksums))


class TensorFile:
    """Reads and never maps, so that memory stays flat and a file that shrinks gives an error, not a crash."""

    def __init__(self, path: Path, size: int, header_crc32: int, checksums_crc32: int | None = None) -> None:
        self.path = path
        if (found := path.stat().st_size) != size:
            raise self.damaged(f"it has {found} bytes, not {size}")
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = file.read(length) if length < min(size, 1 << 27) else b""
        if zlib.crc32(header) != header_crc32:
            raise self.damaged("its header does not match its checksum")
        self._data_start = 8 + length
        table = json.loads(header)
        self.metadata: Mapping[str, str] = table.pop("__metadata__", {})
        self._offsets: dict[str, list[int]] = {key: entry["data_offsets"] for key, entry in table.items()}
        self._checksums = {} if checksums_crc32 is None else self._read_checksums(checksums_crc32)

    def damaged(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {how}")

    def check_all(self) -> None:
        for key, (start, stop) in self._offsets.items():
            self.check(key, stop - start)

    def check(self, key: str, nbytes: int, crc32: int | None = None) -> None:
        """Against the file's own checksum, unless one is given."""
        start, stop = self._offsets.get(key, (0, -1))
        if stop - start != nbytes:
            raise self.damaged(f"it does not hold the {nbytes} bytes of {key} that the manifest lists")
        chunk, checksum = memoryview(bytearray(min(nbytes, _CHUNK_BYTES))), 0
        with self.path.open("rb") as file:
            file.seek(self._data_start + start)
            for done in range(0, nbytes, _CHUNK_BYTES):
                checksum = zlib.crc32(chunk[: file.readinto(chunk[: nbytes - done])], checksum)
        if checksum != (self._checksums[key] if crc32 is None else crc32):
            raise self.damaged(f"{key} does not match its checksum")

    def read_into(self, target: torch.Tensor, key: str, first: int) -> None:
        """Fill a dense CPU tensor of the stored dtype, from element `first` on."""
        with self.path.open("rb") as file:
            file.seek(self._data_start + self._offsets[key][0] + first * target.element_size())
            if file.readinto(memory_of(target)) != target.nbytes:
                raise self.damaged(f"it ends inside {key}")

    def _read_checksums(self, crc32: int) -> dict[str, int]:
        start, _ = self._offsets.pop(_CHECKSUMS, (0, 0))
        with self.path.open("rb") as file:
            file.seek(self._data_start + start)
            content = file.read(4 * len(self._offsets))
        if zlib.crc32(content) != crc32:
            raise self.damaged("its table of checksums does not match its own checksum")
        return dict(zip(self._offsets, struct.unpack(f"<{len(self._offsets)}I", content), strict=True))
