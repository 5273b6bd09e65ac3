"""A group of parameters that are gathered and reduced together."""

from collections.abc import Callable
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any

import torch

from shardwise.distributed.heap import release_freed_pages
from shardwise.distributed.pool import BufferPool
from shardwise.distributed.streams import Transfer, finish
from shardwise.sharding.escaped_views import EscapedViews
from shardwise.sharding.flat_buffer import FlatBuffer
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.partition import UnitPlan, plan_buffers
from shardwise.sharding.scheduler import UnitPolicy
from shardwise.sharding.tensors.checksums import fingerprint
from shardwise.torch_internals import has_views, never_compiled

if TYPE_CHECKING:
    from shardwise.sharding.model import ShardedModel


class UnitState(Enum):
    SHARDED = 1
    """Only this rank's shard holds memory. The parameters fetch their values when they are used."""
    GATHERED = 2
    """The full weights are here or on their way, but the parameters still look sharded."""
    UNSHARDED = 3
    """The parameters are plain views of the full weights. A unit that does not reshard is always so."""


class Sync(IntEnum):
    """How far a unit's gradients travel during backward."""

    NONE = 0
    SHARDS = 1
    REPLICAS = 2


class Unit:
    def __init__(
        self, plan: UnitPlan, model: "ShardedModel", value_of: Callable[[ShardedParameter], torch.Tensor]
    ) -> None:
        """Takes the parameters over one at a time, so that at most one exists twice. Collective."""
        self.model, groups = model, model.groups
        self.number = len(model.units)
        """Its place among the model's units."""
        self.name = plan.name
        self.modules = plan.modules
        self.users = plan.users
        self.parameters = plan.parameters
        self.reshards = plan.reshards
        self.state = UnitState.SHARDED if plan.reshards else UnitState.UNSHARDED
        self.sync = Sync.REPLICAS
        self.gradient_factor = 1.0
        """What its mean gradients are multiplied by."""
        self.device = groups.device
        self._gathers: list[Transfer] = []
        self._contents: list[torch.Tensor] | None = None
        self.escaped_views = EscapedViews(self)
        self.buffers = [FlatBuffer(members, groups) for members in plan_buffers(plan)]
        for buffer in self.buffers:
            for index, parameter in enumerate(buffer.parameters):
                value = value_of(parameter)
                buffer.weights.write(index, value if (boxes := parameter.spec.boxes) is None else boxes.box_of(value))
                del value
                parameter.place(self, buffer, index)
        size = sum(  # it steers prefetching, which must not depend on the size of this rank's boxes
            sum(p.spec.planned_numel for p in each.parameters) if each.placement.boxes > 1 else len(each.layout.whole)
            for each in self.buffers
        )
        trained = sum(parameter.trainable for parameter in self.parameters)
        self.policy = UnitPolicy(size, self.reshards, trained, has_several_modules=len(self.modules) > 1)
        if self.parameters and all(parameter.is_table for parameter in self.parameters):
            self.policy.unshard_in_backward, self.policy.reshard_after_forward = False, True
        if self.reshards or any(parameter.is_spread for parameter in self.parameters):
            model.coordinator.expect_reads()
        if size > 1 << 16:
            release_freed_pages()

    @property
    def present(self) -> bool:
        """The full weights are here, or on their way."""
        return self.state is not UnitState.SHARDED or not self.buffers

    @property
    def viewed(self) -> bool:
        return any(buffer.full is not None and has_views(buffer.full) for buffer in self.buffers)

    @never_compiled
    def visit(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the forward of one of its modules."""
        return self.model.platform.visit(self.number, forward, args, kwargs)

    def start_gather(self, pool: BufferPool, *, keep: bool) -> list[Transfer]:
        """Without `keep` this rank only serves others, and the caller must finish the transfers returned."""
        if not self.model.scheduler.is_pinned(self.number):  # the others have yet to make the edits of such a block
            self.adopt_edits()
        transfers = []
        for buffer in self.buffers:
            full = pool.take(len(buffer.layout.whole), buffer.storage.dtypes.compute, self.device)
            transfer = self.model.groups.streams.overlapped(buffer.weights.gather(full, buffer.gather_over))
            if keep:
                buffer.full, self.state = full, UnitState.GATHERED
                self._gathers.append(transfer)
            else:
                transfer = _then_give_back(transfer, full, pool)
                transfers.append(transfer)
            next(transfer, None)
        return transfers

    def gather_alone(self, pool: BufferPool) -> None:
        """Read the other ranks' shards without them."""
        fulls = [pool.take(len(each.layout.whole), each.storage.dtypes.compute, self.device) for each in self.buffers]
        for buffer, full in zip(self.buffers, fulls, strict=True):
            self.model.one_sided.read_buffer(buffer, full)
        for buffer, full in zip(self.buffers, fulls, strict=True):
            buffer.full, self.state = full, UnitState.GATHERED

    def finish_gather(self) -> None:
        while self._gathers:
            finish(self._gathers.pop(0))
        if self.present:
            self.escaped_views.follow(self.model.groups.pool)

    def bind(self) -> None:
        """From GATHERED to UNSHARDED."""
        if self.state is UnitState.GATHERED:
            self.state = UnitState.UNSHARDED
            for parameter in self.parameters:
                parameter.bind(parameter.view())

    def unbind(self) -> None:
        """Back to GATHERED, keeping what was written meanwhile."""
        self.adopt_edits(final=True)
        if self.reshards and self.state is UnitState.UNSHARDED:
            self.state = UnitState.GATHERED
            for parameter in self.parameters:
                parameter.unbind()

    def reshard(self, pool: BufferPool) -> None:
        self.finish_gather()
        self.unbind()
        self.state = UnitState.SHARDED
        self.escaped_views.note()
        for buffer in self.buffers:
            if buffer.full is not None:
                full, buffer.full = buffer.full, None
                pool.give_back(full)

    def refuse_lost_writes(self) -> None:
        if self.state is UnitState.SHARDED:
            self.escaped_views.refuse_writes()
        self.escaped_views.refuse_writes_to_wholes()

    def watch_contents(self) -> None:
        """While it is pinned, notice even those changes that leave no trace on the parameters."""
        if self._contents is None:
            self._contents = self._fingerprints()

    def adopt_edits(self, *, final: bool = False) -> None:
        """Carry what was written to the gathered weights into this rank's shard. If `final`, no more will be."""
        if not self.reshards or self.state is UnitState.SHARDED:
            return
        if edited := [parameter for parameter in self.parameters if parameter.may_be_edited()]:
            self.finish_gather()
            with self.model.edits.changing():
                if self.model.scheduler.is_pinned(self.number) and self._was_changed(edited):
                    self.model.edits.begin_on_weights()
                for parameter in edited:
                    parameter.adopt_edits(final=final)
        if final:
            self._contents = None

    def _was_changed(self, edited: list[ShardedParameter]) -> bool:
        """By value where possible: ranks may come to the same values by different means, such as a broadcast."""
        if self._contents is None:
            return any(parameter.was_written() or parameter.displaced() is not None for parameter in edited)
        before, self._contents = self._contents, self._fingerprints()
        assigned = any(parameter.displaced() is not None for parameter in edited)
        return assigned or not all(map(torch.equal, before, self._contents))

    def _fingerprints(self) -> list[torch.Tensor]:
        return [fingerprint(buffer.full) for buffer in self.buffers if buffer.full is not None]


def _then_give_back(transfer: Transfer, full: torch.Tensor, pool: BufferPool) -> Transfer:
    yield from transfer
    pool.give_back(full)
