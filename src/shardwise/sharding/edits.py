"""Keep the ranks in step when a script writes to weights or gradients, and notice when it has not."""

from typing import TYPE_CHECKING

import torch

from shardwise.distributed.coordinator import describe_by_rank
from shardwise.errors import RankMismatchError
from shardwise.sharding.parameter import ShardedParameter

if TYPE_CHECKING:
    from shardwise.sharding.model import ShardedModel


class Edits:
    def __init__(self, model: "ShardedModel") -> None:
        self._model = model
        self._checksums: dict[int, torch.Tensor] = {}
        """Of gathered weights that were written to, by the parameter's number."""

    def begin(self, *, after_barrier: bool = False) -> None:
        """Call before a shard changes. It waits until no rank still reads the old values, once for a run of edits."""
        coordinator = self._model.coordinator
        if not coordinator.editing and not after_barrier:
            self._model.barrier("an in-place edit of sharded weights or gradients")
        coordinator.begin_editing()

    def note_write(self, parameter: ShardedParameter, weights: torch.Tensor) -> None:
        """Each rank keeps only its own range of these, which is right only if all wrote the same."""
        self._checksums[parameter.number] = _checksum(weights)

    def suspects(self) -> list[int]:
        """The parameters whose full weights this rank has written to since the last `compare`."""
        if self._model.coordinator.size == 1:
            return []
        resident = (p for unit in self._model.units if not unit.reshards for p in unit.parameters)
        return [*self._checksums, *(parameter.number for parameter in resident if parameter.was_written())]

    def compare(self) -> None:
        """Raise on all ranks if they have written different values. All ranks must be here."""
        model = self._model
        numbers = sorted({number for theirs in model.coordinator.share_json(self.suspects()) for number in theirs})
        parameters = [model.parameters[number] for number in numbers]
        sums = [self._checksums.get(p.number) if p.unit.reshards else _checksum(p.tensor) for p in parameters]
        self._checksums.clear()
        for parameter in parameters:
            parameter.forget_writes()
        table = model.coordinator.share_json([None if value is None else int(value) for value in sums]) if sums else []
        for parameter, theirs in zip(parameters, zip(*table, strict=True), strict=True):
            if len(set(theirs)) > 1:
                kinds = list(dict.fromkeys(theirs))
                versions = describe_by_rank([f"version {kinds.index(value) + 1}" for value in theirs], "has")
                raise RankMismatchError(
                    f"ranks have written different values to {parameter.name} ({versions}). Every rank must make the "
                    "same edits: none may depend on a rank's own data, as those of Embedding(max_norm=) do, or be "
                    "made inside join once a rank has run out of data"
                )


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Exact, and computed without waiting for the device."""
    bits = tensor.detach().reshape(-1).view(torch.int16 if tensor.itemsize > 1 else torch.uint8)
    return sum((piece.sum(dtype=torch.int64) for piece in bits.split(1 << 22)), bits.new_zeros((), dtype=torch.int64))
