"""Numbers by which ranks compare what they write, without sending it."""

import functools
import zlib
from typing import Any

import torch

from shardwise.sharding.tensors.operands import flatten

Checksum = int | torch.Tensor
"""A tensor stays on its device until it is compared. Sums wrap around."""

_PIECE = 1 << 18
_ROW = 512


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """It is exact, and depends on where each value stands: two masks with as many ones differ in it."""
    flat = tensor.detach().to_dense().resolve_conj().reshape(-1).contiguous()
    total = flat.new_zeros((), dtype=torch.int64)
    weights = _weights(flat.device)
    for piece in flat.view(torch.int16 if flat.itemsize > 1 else torch.uint8).split(_PIECE) if flat.numel() else ():
        total = total * 1_000_003 + (piece * weights[: len(piece)]).sum()
    return total


def fingerprint(flat: torch.Tensor) -> torch.Tensor:
    """A cheaper one for a large buffer of whole 8-byte words: their sums by row and by column, and those left over."""
    words = flat.view(torch.int64)
    table = words[: len(words) // _ROW * _ROW].view(-1, _ROW)
    return torch.cat([table.sum(0), table.sum(1), words[table.numel() :]])


def checksum_of_operands(operands: Any) -> Checksum:
    """Of the plain tensors and numbers among them. What means a whole tensor is the same on all ranks anyway."""
    total: Checksum = 0
    values: list[object] = flatten(operands, (torch.Tensor, int, float, slice))
    for value in values:
        if not isinstance(value, torch.Tensor):
            total = total + zlib.crc32(repr(value).encode())
        elif not hasattr(value, "full_tensor"):
            total = total + checksum(value)
        elif shard := getattr(value, "shard", None):
            total = total + shard.history
    return total


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        return torch.randint(1 << 40, (_PIECE,), generator=generator, device="cpu").to(device)
