"""Run an optimizer that needs whole tensors on a sharded model.

Each parameter has one owner among the ranks that hold a part of it. The owner keeps its optimizer state, collects the
parts for the update, and sends them back. A parameter that lies within one rank's range does not travel.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from shardwise.distributed.startup import has_nccl
from shardwise.optim.own_step import OwnStep
from shardwise.optim.rules import Row
from shardwise.sharding.model import Slot

_BATCH_PER_RANK = 1 << 24


@dataclass(frozen=True, eq=False)
class ShardRow(Row):
    slot: Slot
    owner: int | None = None
    """Set if `master` stands for the whole parameter: it has its shape on this rank, and is empty on the others."""

    def part_of(self, full: torch.Tensor) -> torch.Tensor:
        """What this rank keeps of per-element optimizer state."""
        return self.slot.part_of(full) if self.owner is None else full


def row_for(slot: Slot, group: int, owner: int | None) -> ShardRow:
    master = torch.nn.Parameter(slot.master().data if owner is None else stand_in(slot, owner))
    low_precision = slot.buffer.weights.low_precision
    low_precision = None if low_precision is None else slot.buffer.owned(slot.index, low_precision)
    return ShardRow(master, group, low_precision, slot.buffer.storage.state_store, slot, owner)


def holders(slot: Slot) -> dict[int, slice]:
    """The ranks of this replica that hold a part of the parameter, and which elements."""
    placement, layout = slot.buffer.placement, slot.buffer.layout
    replica = placement.coordinate(dist.get_rank(), "replicas") * placement.state_shards
    parts = {}
    for place, rank in enumerate(placement.ranks[replica : replica + placement.state_shards]):
        spread, shard = divmod(place, placement.weight_shards)
        theirs = layout.whole.part(shard, placement.weight_shards).part(spread, placement.spread)
        if (part := theirs.within(layout.slots[slot.index])).stop > part.start:
            parts[rank] = part
    return parts


def choose_owner(slot: Slot, burden: Counter[int]) -> int:
    """The holder with the least state so far. Every replica comes to the corresponding answer."""
    owner = min(holders(slot), key=burden.__getitem__, default=dist.get_rank())
    burden[owner] += math.prod(slot.parameter.shape)
    return owner


def stand_in(slot: Slot, owner: int) -> torch.Tensor:
    """What the optimizer holds between updates. It takes no memory."""
    return slot.master().new_zeros(()).expand(slot.parameter.shape if owner == dist.get_rank() else (0,))


class WholeStep(OwnStep):
    def __init__(self, optimizer: Optimizer, batch_size: int | None, shards: int, device: torch.device) -> None:
        super().__init__(optimizer, (batch_size or _BATCH_PER_RANK) * shards, sharded=True)
        self._wire = device if has_nccl() else torch.device("cpu")

    def _has_hooks(self) -> bool:
        """On any rank. One may log alone, and all must make the same batches."""
        found = torch.tensor(int(super()._has_hooks()), device=self._wire)
        dist.all_reduce(found)
        return bool(found)

    def _own_part(self, row: ShardRow) -> torch.Tensor:
        return row.slot.master()

    def _size(self, row: ShardRow) -> int:
        return math.prod(row.slot.parameter.shape)  # the same on all ranks, and so are the batches

    def _step_batch(self, batch: Sequence[tuple[ShardRow, torch.Tensor]], factor: float, *, counts: bool) -> None:
        masters = [(row, self._whole(row, row.slot.master()), row.slot.master()) for row, _ in batch]
        gradients = [(row, self._whole(row, gradient), gradient) for row, gradient in batch]
        self._move([*masters, *gradients], inward=True)
        owned = []
        for (row, master, _), (_, gradient, _) in zip(masters, gradients, strict=True):
            if master is not None and gradient is not None:
                row.master.data = master.view(row.master.shape)
                owned.append((row, gradient.view(row.master.shape)))
        super()._step_batch(owned, factor, counts=counts)
        self._move(masters, inward=False)
        for row, _ in owned:
            row.master.data = stand_in(row.slot, dist.get_rank())

    def _whole(self, row: ShardRow, part: torch.Tensor) -> torch.Tensor | None:
        if row.owner != dist.get_rank():
            return None
        return part if part.numel() == self._size(row) else part.new_empty(self._size(row))

    def _move(self, tensors: Sequence[tuple[ShardRow, torch.Tensor | None, torch.Tensor]], *, inward: bool) -> None:
        """Between each part and its place in the owner's whole."""
        messages, arrivals = [], []

        def post(tensor: torch.Tensor, peer: int | None, *, send: bool) -> None:
            wire = tensor.to(self._wire)
            messages.append(dist.P2POp(dist.isend if send else dist.irecv, wire, peer))
            arrivals.extend([] if send or wire is tensor else [(tensor, wire)])

        for row, whole, part in tensors:
            if whole is None and part.numel():
                post(part, row.owner, send=inward)
            elif whole is not None and whole is not part:
                for rank, place in holders(row.slot).items():
                    if rank == dist.get_rank():
                        arrivals.append((whole[place], part) if inward else (part, whole[place]))
                    else:
                        post(whole[place], rank, send=not inward)
        for work in dist.batch_isend_irecv(messages) if messages else ():
            work.wait()
        for target, source in arrivals:
            target.copy_(source)
