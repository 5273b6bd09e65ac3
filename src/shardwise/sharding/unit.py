"""A unit's memory: one flat buffer for each kind of parameter in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwise.distributed.groups import Groups
from shardwise.distributed.heap import release_freed_pages
from shardwise.distributed.pool import BufferPool, has_views
from shardwise.distributed.transports import Transfer, Transport, finish
from shardwise.platforms.interface import Parameter
from shardwise.sharding.flat_gradients import FlatGradients
from shardwise.sharding.flat_weights import FlatWeights
from shardwise.sharding.layout import Placement, lay_out
from shardwise.sharding.partition import UnitPlan, plan_buffers
from shardwise.sharding.storage import Storage


class FlatBuffer:
    def __init__(self, parameters: Sequence[Parameter], storage: Storage, placement: Placement) -> None:
        self.parameters = parameters
        self.storage = storage
        self.placement = placement if storage.trainable else placement.without_state()
        self.layout = lay_out([p.shape for p in parameters], self.placement, dist.get_rank())
        self.weights = FlatWeights(self.layout, self.placement, storage)
        self._places = [_place(p.shape, slot.start) for p, slot in zip(parameters, self.layout.slots, strict=True)]
        self._owned = [slot.within(self.layout.state) for slot in self.layout.slots]
        self.full = None if placement.reshards else self.weights.shard
        """All the weights, in the compute dtype. At rest, a transient buffer has none."""

    def connect(self, groups: Groups) -> None:
        self.gather_over: Transport | None = groups.transport("gather", self.placement.teams("weight_shards"))
        self.publish_over: Transport | None = groups.transport("gather", self.placement.teams("spread"))
        self.gradients = FlatGradients(self.layout, self.placement, self.storage, groups)

    def view(self, index: int) -> torch.Tensor:
        """One parameter's full weights."""
        assert self.full is not None
        shape, strides, start = self._places[index]
        return self.full.as_strided(shape, strides, self.full.storage_offset() + start)

    def owned(self, index: int, state: torch.Tensor) -> torch.Tensor:
        """One parameter's part of this rank's masters or gradients: flat, unless state is not cut at all."""
        part = state[self._owned[index]]
        return part.view(self.parameters[index].shape) if self.placement.state_shards == 1 else part


class Unit:
    def __init__(
        self,
        plan: UnitPlan,
        storage_of: Mapping[Any, Storage],
        value_of: Callable[[Any], torch.Tensor],
        device: torch.device,
    ) -> None:
        """Takes the parameters over one at a time, so that at most one exists twice."""
        self.name = plan.name
        self.modules = plan.modules
        self.reshards = plan.placement.reshards
        self._device = device
        self._gathers: list[Transfer] = []
        self.bound = False
        self._lent_for_writing = False
        self.buffers = [FlatBuffer(members, kind, plan.placement) for kind, members in plan_buffers(plan, storage_of)]
        for buffer in self.buffers:
            for index, parameter in enumerate(buffer.parameters):
                buffer.weights.write(index, value_of(parameter))
                if self.reshards:
                    parameter.rest(buffer.storage.compute, device)
                else:
                    parameter.bind(buffer.view(index))
        if self.size > 1 << 16:
            release_freed_pages()

    @property
    def size(self) -> int:
        return sum(len(buffer.layout.whole) for buffer in self.buffers)

    @property
    def present(self) -> bool:
        """The full weights are here, or on their way."""
        return all(buffer.full is not None for buffer in self.buffers)

    @property
    def viewed(self) -> bool:
        return any(buffer.full is not None and has_views(buffer.full) for buffer in self.buffers)

    def start_gather(self, pool: BufferPool, *, keep: bool) -> list[Transfer]:
        """Without `keep` this rank only serves others, and the caller must finish the transfers returned."""
        transfers = []
        for buffer in self.buffers:
            full = pool.take(len(buffer.layout.whole), buffer.storage.compute, self._device)
            transfer = buffer.weights.gather(full, buffer.gather_over)
            if keep:
                buffer.full = full
                self._gathers.append(transfer)
            else:
                transfer = _then_give_back(transfer, full, pool)
                transfers.append(transfer)
            next(transfer, None)
        return transfers

    def finish_gather(self) -> None:
        while self._gathers:
            finish(self._gathers.pop(0))

    def bind(self) -> None:
        if not self.bound:
            self.bound = True
            for buffer in self.buffers:
                for index, parameter in enumerate(buffer.parameters):
                    parameter.bind(buffer.view(index))

    def expect_edits(self) -> None:
        self._lent_for_writing = True

    def reshard(self, pool: BufferPool) -> None:
        self.finish_gather()
        for buffer in self.buffers:
            if buffer.full is None:
                continue
            assigned = [parameter.displaced() for parameter in buffer.parameters] if self.bound else []
            written = [p.rest(buffer.storage.compute, self._device) for p in buffer.parameters] if self.bound else []
            if self._lent_for_writing or any(written):
                buffer.weights.adopt_edits(buffer.full)
            for index, value in enumerate(assigned):
                if value is not None:
                    buffer.weights.write(index, value)
            full, buffer.full = buffer.full, None
            pool.give_back(full)
        self.bound = self._lent_for_writing = False


def _place(shape: tuple[int, ...], start: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """Worked out once, since a model of small layers makes thousands of views a step."""
    return shape, torch.empty(shape, device="meta").stride(), start


def _then_give_back(transfer: Transfer, full: torch.Tensor, pool: BufferPool) -> Transfer:
    yield from transfer
    pool.give_back(full)
