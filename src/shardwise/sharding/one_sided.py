"""Read and write other ranks' shards of the weights without them, after a round that they were absent from."""

import zlib
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from shardwise.distributed.mesh import Axis
from shardwise.distributed.watchdog import Patience
from shardwise.offload.disk import evict

if TYPE_CHECKING:
    from shardwise.sharding.flat_buffer import FlatBuffer
    from shardwise.sharding.model import ShardedModel
    from shardwise.sharding.parameter import ShardedParameter

# A rank waits for the others about as long as reading without them would take.
_BYTES_A_SECOND = 1e9
SHORTEST_PATIENCE, LONGEST_PATIENCE = 0.05, 3.0


def patience_for(size: float) -> Patience:
    """For so many bytes."""
    return Patience(min(max(size / _BYTES_A_SECOND, SHORTEST_PATIENCE), LONGEST_PATIENCE))


class OneSided:
    """Shards change only after a barrier, and no rank is absent until it has finished the change."""

    def __init__(self, model: "ShardedModel") -> None:
        self._model = model

    def read_buffer(self, buffer: "FlatBuffer", full: torch.Tensor) -> None:
        holders = next(ranks for ranks in buffer.placement.groups(Axis.SHARD) if dist.get_rank() in ranks)
        parts = dict(zip(holders, full.view(len(holders), -1), strict=True))
        self._model.groups.streams.copy(parts.pop(dist.get_rank()), buffer.weights.shard)
        evict(buffer.weights.shard)
        self._read(parts, buffer=buffer.number, index=None)

    def read_parameter(self, parameter: "ShardedParameter") -> torch.Tensor:
        """Its box, in the dtype that the script sees."""
        cut, own = parameter.weight_cut(), parameter.weight_shard().read()
        with torch.inference_mode(False):
            box = torch.empty(cut.local_shape, dtype=own.dtype, device=self._model.groups.device)
        box.view(-1)[cut.own].copy_(own)
        evict(own)
        parts = {rank: box.view(-1)[part] for rank, part in cut.parts().items() if rank != dist.get_rank()}
        self._read(parts, buffer=parameter.buffer.number, index=parameter.index)
        return cut.arranged(box)

    def write_parameter(self, parameter: "ShardedParameter", whole: torch.Tensor, *, may_be_equal: bool) -> bool:
        """Set every rank's part, in host memory. Returns False if a rank has yet to make the parameter."""
        flat, place = whole.detach().reshape(-1).cpu(), {"buffer": parameter.buffer.number, "index": parameter.index}
        parts = {rank: flat[part] for rank, part in parameter.weight_cut().parts().items() if rank != dist.get_rank()}
        ask = self._model.groups.ask
        questions = {rank: ({**place, "compare": may_be_equal}, None, None) for rank in parts}
        found = dict(zip(parts, ask(self._model.coordinator.number, "find", questions), strict=True))
        if None in found.values():
            return False
        differing = [rank for rank, part in parts.items() if not may_be_equal or found[rank] != _crc(part)]
        ask(self._model.coordinator.number, "write", {rank: (place, parts[rank], None) for rank in differing})
        return True

    def answer(self, action: str, buffer: int, index: int | None, **fields: Any) -> Any:
        """On the side channel's thread."""
        if action == "find" and buffer >= len(self._model.buffers):
            return None
        weights = self._model.buffers[buffer].weights
        own = weights.shard if index is None else weights.own(index)
        try:
            if action == "read":
                return self._model.groups.streams.read_aside(own).to(getattr(torch, fields["dtype"]))
            if action == "find":
                return _crc(own) if fields["compare"] else 0
            own.copy_(fields["payload"].view(own.dtype))
            self._model.buffers[buffer].parameters[index or 0].edit_count += 1
            return None
        finally:
            evict(own)

    def _read(self, parts: dict[int, torch.Tensor], **place: int | None) -> None:
        arriving = {rank: part if part.is_cpu else torch.empty_like(part, device="cpu") for rank, part in parts.items()}
        questions = {
            rank: ({**place, "dtype": str(part.dtype).removeprefix("torch.")}, None, part)
            for rank, part in arriving.items()
        }
        self._model.groups.ask(self._model.coordinator.number, "read", questions)
        for rank, part in parts.items():
            if not part.is_cpu:
                part.copy_(arriving[rank])


def _crc(part: torch.Tensor) -> int:
    return zlib.crc32(part.contiguous().view(torch.uint8).numpy().data)
