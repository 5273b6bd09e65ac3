"""Run an optimizer that needs whole tensors on a sharded model.

Each parameter has one owner among the ranks that hold a part of it. The owner keeps its optimizer state, collects the
parts for the update, and sends them back. A parameter that lies within one rank's range does not travel.
"""

import math
from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from shardwise.distributed.streams import finish
from shardwise.distributed.transports import Message
from shardwise.optim.own_step import OwnStep
from shardwise.optim.rows import ShardRow, stand_in
from shardwise.sharding.parameter import ShardedParameter

_BATCH_PER_RANK = 1 << 24


def choose_owner(parameter: ShardedParameter, burdens: dict[frozenset[int], Counter[int]]) -> int:
    """The holder with the least state so far. Every replica comes to the corresponding answer."""
    # Boxes may have other holders than whole parameters, and all of a parameter's holders must have counted alike.
    burden = burdens.setdefault(frozenset(parameter.state_cut().holders), Counter())
    owner = min(sorted(parameter.state_cut().parts()), key=burden.__getitem__, default=dist.get_rank())
    burden[owner] += math.prod(parameter.shape)
    return owner


class WholeStep(OwnStep):
    def __init__(self, optimizer: Optimizer, batch_size: int | None, shards: int, device: torch.device) -> None:
        super().__init__(optimizer, (batch_size or _BATCH_PER_RANK) * shards)
        self._device = device

    def _own_part(self, row: ShardRow) -> torch.Tensor:
        return row.parameter.master()

    def _size(self, row: ShardRow) -> int:
        return math.prod(row.parameter.shape)  # the same on all ranks, and so are the batches

    def _step_batch(self, batch: Sequence[tuple[ShardRow, torch.Tensor]], factor: float, *, counts: bool) -> None:
        masters = [(row, self._whole(row, row.parameter.master()), row.parameter.master()) for row, _ in batch]
        gradients = [(row, self._whole(row, gradient), gradient) for row, gradient in batch]
        self._move([*masters, *gradients], inward=True)
        owned = []
        for (row, master, _), (_, gradient, _) in zip(masters, gradients, strict=True):
            if master is not None and gradient is not None:
                arranged = row.parameter.state_cut().arranged
                row.master.data = arranged(master).view(row.master.shape)
                owned.append((row, arranged(gradient).view(row.master.shape)))
        super()._step_batch(owned, factor, counts=counts)
        for row, master, _ in masters:
            if master is not None and row.parameter.spec.boxes:
                master.copy_(row.parameter.state_cut().in_parts_order(row.master.detach()))
        self._move(masters, inward=False)
        for row, _ in owned:
            row.master.data = stand_in(row.parameter, dist.get_rank())

    def _whole(self, row: ShardRow, part: torch.Tensor) -> torch.Tensor | None:
        if row.layout.owner != dist.get_rank():
            return None
        return part if part.numel() == self._size(row) else part.new_empty(self._size(row))

    def _move(self, tensors: Sequence[tuple[ShardRow, torch.Tensor | None, torch.Tensor]], *, inward: bool) -> None:
        """Between each part and its place in the owner's whole. Parameters that lie alike travel together."""
        for placement in dict.fromkeys(row.parameter.spec.storage.placement for row, _, _ in tensors):
            alike = [each for each in tensors if each[0].parameter.spec.storage.placement == placement]
            for is_boxed in (False, True):
                self._exchange([each for each in alike if bool(each[0].parameter.spec.boxes) == is_boxed], inward)

    def _exchange(self, tensors: Sequence[tuple[ShardRow, torch.Tensor | None, torch.Tensor]], inward: bool) -> None:
        messages, arrivals = [], []

        def post(tensor: torch.Tensor, peer: int, *, send: bool) -> None:
            staged = tensor.to(self._device)
            messages.append(Message(peer, staged, send))
            arrivals.extend([] if send or staged is tensor else [(tensor, staged)])

        for row, whole, part in tensors:
            if whole is None and part.numel():
                assert row.layout.owner is not None
                post(part, row.layout.owner, send=inward)
            elif whole is not None and whole is not part:
                for rank, place in row.parameter.state_cut().parts().items():
                    if rank == dist.get_rank():
                        arrivals.append((whole[place], part) if inward else (part, whole[place]))
                    else:
                        post(whole[place], rank, send=not inward)
        if tensors and (transport := tensors[0][0].parameter.state_cut().transport):
            finish(transport.exchange(messages))
        for target, source in arrivals:
            target.copy_(source)
