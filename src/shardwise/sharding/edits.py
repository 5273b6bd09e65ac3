"""Keep the ranks in step when a script writes to weights or gradients, and notice when it has not."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from shardwise.distributed.coordinator import describe_by_rank
from shardwise.errors import RankMismatchError
from shardwise.sharding.kin import Kin
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.tensors.checksums import Checksum, checksum

if TYPE_CHECKING:
    from shardwise.sharding.model import ShardedModel

_EDIT = "an in-place edit of sharded weights or gradients"


class Edits:
    def __init__(self, model: "ShardedModel") -> None:
        self._model = model
        self._compares = model.coordinator.size > 1
        self.values_may_differ = False
        """Ranks must still make the same edits, but each may draw its own numbers."""
        self._checksums: dict[int, torch.Tensor] = {}
        """Of gathered weights that were written to, by the parameter's number."""
        self._operands: dict[str, list[Checksum]] = {}
        """Checksums of all that was written into each sharded tensor, by its name."""
        self._kin: dict[str, Kin] = {}
        """For those names whose values need agree only within these sets of ranks."""
        self._all_are_changing = False

    @contextlib.contextmanager
    def changing(self, *, after_barrier: bool = False) -> Iterator[None]:
        """Around one change of shards, from before its barrier. No other rank can read this one's meanwhile."""
        with self._model.coordinator.lock:
            before = self._all_are_changing
            if after_barrier:
                self._all_are_changing = True
                self.begin(after_barrier=True)
            try:
                yield
            finally:
                self._all_are_changing = before

    def begin_on_weights(self) -> None:
        """Inside `changing`. A rank may read weights alone between any two changes, so each has its barrier."""
        model = self._model
        if not (model.coordinator.editing and (self._all_are_changing or model.in_optimizer_step)):
            model.barrier(_EDIT)
        self._all_are_changing = True
        self.begin(after_barrier=True)

    def begin(self, *, after_barrier: bool = False) -> None:
        """Call before a shard changes. It waits until no rank still reads the old values, once for a run of edits."""
        coordinator = self._model.coordinator
        if not coordinator.editing and not after_barrier:
            self._model.barrier(_EDIT)
        coordinator.begin_editing()

    def note_write(self, parameter: ShardedParameter, weights: torch.Tensor) -> None:
        """Each rank keeps only its own range of these, which is right only if all wrote the same."""
        if self._compares and not self.values_may_differ:
            self._checksums[parameter.number] = checksum(weights)

    def note_operands(self, name: str, operands: Checksum, kin: Kin | None = None) -> None:
        """Likewise for the operands of an operation that changes a sharded tensor."""
        if self._compares:
            self._kin.update({name: kin} if kin else {})
            self._operands.setdefault(name, []).extend([1] if self.values_may_differ else [1, operands])

    def have_been_made(self) -> bool:
        """On this rank, since the last `compare`."""
        return bool(self._operands or self._suspects())

    def fingerprint(self) -> list[tuple[str, int]]:
        """Of the operands so far. It is the same on all ranks, unless `compare` would raise."""
        return sorted((name, total) for name, total in self._totals().items() if name not in self._kin)

    def _totals(self) -> dict[str, int]:
        return {name: sum(map(int, sums)) for name, sums in self._operands.items()}

    def _suspects(self) -> list[int]:
        """The parameters whose full weights this rank has written to since the last `compare`."""
        if not self._compares:
            return []
        resident = (p for unit in self._model.units if not unit.reshards for p in unit.parameters)
        return [*self._checksums, *(parameter.number for parameter in resident if parameter.was_written())]

    def compare(self) -> None:
        """Raise on all ranks if they have written different values. All ranks must be here."""
        model = self._model
        numbers = sorted({number for theirs in model.coordinator.share_json(self._suspects()) for number in theirs})
        if any(model.parameters[number].unit.reshards for number in numbers):
            # Edits in a pass reach the shards without a barrier, so a rank that left a replay could read them too soon.
            model.coordinator.forget_recordings()
        own = self._totals()
        for parameter in (model.parameters[number] for number in numbers):
            written = self._checksums.get(parameter.number) if parameter.is_spread else checksum(parameter.tensor)
            self._kin.update({parameter.name: kin} if (kin := parameter.spec.kin) else {})
            own[parameter.name] = own.get(parameter.name, 0) + (0 if written is None else 1 + int(written))
            if not parameter.is_spread:
                parameter.forget_writes()
        self._checksums.clear()
        self._operands.clear()
        table = model.coordinator.share_json(own)
        for name in dict.fromkeys(name for theirs in table for name in theirs):
            values = [theirs.get(name, 0) for theirs in table]
            by_rank, kinds = dict(zip(model.groups.ranks, values, strict=True)), list(dict.fromkeys(values))
            if any(len({by_rank[rank] for rank in ranks}) > 1 for ranks in self._kin.get(name, [model.groups.ranks])):
                versions = describe_by_rank([f"version {kinds.index(value) + 1}" for value in values], "has")
                raise RankMismatchError(
                    f"ranks have written different values to {name} ({versions}). Every rank must make the same "
                    "edits: average what comes from a rank's own data first, and seed random numbers alike. That "
                    "rules out Embedding(max_norm=), and edits inside join once a rank has run out of data. To edit "
                    "on one rank, use GatheredParameters(modifier_rank=)"
                )
