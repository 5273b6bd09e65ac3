"""A model whose parameters live in units, wired to a scheduler."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

from shardwise.distributed.coordinator import Call, Coordinator, Level
from shardwise.distributed.groups import Groups
from shardwise.distributed.transports import Transfer, finish
from shardwise.errors import UsageError
from shardwise.offload.disk import evict
from shardwise.offload.stores import Store
from shardwise.platforms.interface import Parameter, Platform
from shardwise.sharding.executor import Executor, Sync
from shardwise.sharding.scheduler import Budgets, Scheduler, UnitPolicy
from shardwise.sharding.unit import FlatBuffer, Unit
from shardwise.timeline import Timeline


@dataclass(frozen=True)
class Slot:
    """Where one parameter is kept."""

    unit: int
    buffer: FlatBuffer
    index: int

    @property
    def parameter(self) -> Parameter:
        return self.buffer.parameters[self.index]

    def master(self) -> torch.Tensor:
        return self.buffer.owned(self.index, self.buffer.weights.master)

    def gradient(self) -> torch.Tensor | None:
        reduced = self.buffer.gradients.reduced
        return None if reduced is None else self.buffer.owned(self.index, reduced)

    def part_of(self, full: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a tensor that has the parameter's true shape."""
        layout = self.buffer.layout
        part = full.reshape(-1)[layout.state.within(layout.slots[self.index])]
        return part.view(self.parameter.shape) if self.buffer.placement.state_shards == 1 else part


class Driver(Protocol):
    """Whatever trains the model: the engine, or the glue behind `fully_shard`."""

    def gradient_factor(self) -> float:
        """What to multiply an arriving gradient by."""

    def backward_started(self) -> None: ...

    def backward_ended(self, *, failed: bool) -> None: ...


class ShardedModel:
    def __init__(
        self, platform: Platform, groups: Groups, coordinator: Coordinator, budgets: Budgets, timeline: Timeline
    ) -> None:
        self.platform = platform
        self.groups = groups
        self.coordinator = coordinator
        self.timeline = timeline
        self.units: list[Unit] = []
        self.buffers: list[FlatBuffer] = []
        self.slots: dict[Parameter, Slot] = {}
        self.driver: Driver | None = None
        self.optimizer: Any = None
        self._closed = False
        self._policies: list[UnitPolicy] = []
        self.executor = Executor(coordinator, groups.pool, timeline)
        self.scheduler = Scheduler(self._policies, budgets, self.executor)
        platform.report_to(self)

    def add(self, unit: Unit) -> None:
        """All ranks add the same units in the same order."""
        number = len(self.units)
        self.units.append(unit)
        self._policies.append(_policy(unit))
        self.executor.add(unit)
        for buffer in unit.buffers:
            buffer.connect(self.groups)
            self.buffers.append(buffer)
            for index, parameter in enumerate(buffer.parameters):
                self.slots[parameter] = Slot(number, buffer, index)
                parameter.attach(self, functools.partial(self._take_gradient, self.slots[parameter]))
        for module in unit.modules:
            self.platform.wrap(module, "forward", functools.partial(self.platform.visit, number))

    def hand_over(self, parameter: Parameter) -> torch.Tensor:
        """Give up a parameter to its next owner, and return its full masters. All ranks call it."""
        slot = self.slots.pop(parameter)
        value = self.full_master(slot)
        if self.slots.keys().isdisjoint(slot.buffer.parameters):
            slot.buffer.weights.free()
        if not self.slots:
            self.close()
        return value

    def barrier(self, name: str, *, open_to_joined: bool = False) -> None:
        """Wait until all ranks have made the same call, or raise on all if they cannot."""
        self.executor.barrier(Call(Level.COLLECTIVE, name, open_to_joined))

    def send_gradients(self) -> None:
        """Start reducing all that is still local, whatever `no_sync` said. A `barrier` completes it."""
        self.executor.reduce(range(len(self.units)), Sync.REPLICAS)

    def clear_gradients(self) -> None:
        for buffer in self.buffers:
            buffer.gradients.clear()

    def borrow(self, slots: Sequence[Slot], *, in_backward: bool, writable: bool) -> list[torch.Tensor]:
        """The full weights of resting parameters."""
        self.scheduler.borrow(list(dict.fromkeys(slot.unit for slot in slots)), in_backward=in_backward)
        for slot in slots if writable else ():
            self.units[slot.unit].expect_edits()
        return [slot.buffer.view(slot.index) for slot in slots]

    def publish(self) -> None:
        """After an update, hand each rank's new weights to the ranks that keep them too."""
        transfers: list[Transfer] = []
        for buffer in self.buffers:
            shard = buffer.weights.shard
            if buffer.publish_over and buffer.storage.weight_store == Store(self.groups.device):
                transfers.append(buffer.publish_over.gather(shard))
                next(transfers[-1])
            elif buffer.publish_over:  # offloaded shards pass through the device one at a time
                staged = shard.to(self.groups.device)
                finish(buffer.publish_over.gather(staged))
                evict(shard.copy_(staged))
        with self.timeline.waiting():
            for transfer in transfers:
                finish(transfer)

    def adopt_edits(self, buffers: Sequence[FlatBuffer] | None = None, *, allow_displaced: bool = False) -> None:
        """Bring masters up to date with whatever the user has written to the weights."""
        self.scheduler.release_idle()
        for unit in self.units if self.scheduler.has_pins else ():
            unit.finish_gather()
        for buffer in self.buffers if buffers is None else buffers:
            if buffer.full is not None:
                buffer.weights.adopt_edits(buffer.full)
            for parameter in () if allow_displaced else buffer.parameters:
                if parameter.displaced() is not None:  # it may be a moving average that is about to be swapped out
                    raise UsageError(
                        f"{parameter.name}.data has been assigned another tensor since the last update; "
                        "assign the old one back first, or write with copy_"
                    )

    def full_master(self, slot: Slot) -> torch.Tensor:
        """A copy. All ranks must have met, and adopted edits."""
        whole, displaced = self.assemble(slot, slot.master()), slot.parameter.displaced()
        return whole if displaced is None else whole.copy_(displaced)

    def parameter_was_copied(self, name: str, copy: Any) -> None:
        """The copy is a plain parameter, and stays one."""

    def write(self, slot: Slot, value: torch.Tensor) -> None:
        """Set a parameter and its masters. Every rank passes the same value."""
        self.scheduler.release_idle()
        self.units[slot.unit].finish_gather()
        slot.parameter.reclaim()
        slot.buffer.weights.write(slot.index, value)
        if slot.buffer.placement.reshards and slot.buffer.full is not None:
            slot.buffer.view(slot.index).copy_(value)

    def assemble(self, slot: Slot, part: torch.Tensor) -> torch.Tensor:
        """Join the parts of a parameter's state, or one rank's whole, in its true shape. Ranks must have met."""
        placement = slot.buffer.placement
        full = torch.zeros(slot.parameter.shape, dtype=part.dtype, device=self.groups.device)
        if placement.state_shards == 1 or placement.coordinate(dist.get_rank(), "replicas") == 0:
            if part.numel() == full.numel():
                full.copy_(part.view(full.shape))
            elif part.numel():
                slot.part_of(full).copy_(part)
            evict(part)
        if placement.state_shards > 1:
            dist.all_reduce(full.view(-1).view(torch.uint8))  # one rank fills each byte, so the sum is exact
        return full

    def check_open(self) -> None:
        if self._closed:
            raise UsageError("this engine's model has been passed to initialize again; use the new engine")

    def close(self) -> None:
        self._closed = True
        self.platform.unhook()
        self.groups.pool.clear()

    def _take_gradient(self, slot: Slot, gradient: torch.Tensor) -> None:
        if not slot.parameter.trainable:
            return
        if self.driver is None:
            raise UsageError(f"{slot.parameter.name} received a gradient, but no engine is training its model")
        slot.buffer.gradients.add(slot.index, gradient, self.driver.gradient_factor())
        self.scheduler.gradient_ready(slot.unit, slot.parameter)


def _policy(unit: Unit) -> UnitPolicy:
    return UnitPolicy(
        size=unit.size,
        reshards=unit.reshards,
        gradient_count=sum(len(buffer.parameters) for buffer in unit.buffers if buffer.storage.trainable),
        has_several_modules=len(unit.modules) > 1,
    )
