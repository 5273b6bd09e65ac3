"""A model whose parameters live in units, wired to a scheduler."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise import torch_internals as internals
from shardwise.distributed.coordinator import Call, Coordinator, Level, Request, digest
from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.watchdog import Patience
from shardwise.errors import UsageError
from shardwise.sharding.driver import Driver, Untrained
from shardwise.sharding.edits import Edits
from shardwise.sharding.executor import Executor
from shardwise.sharding.flat_buffer import FlatBuffer
from shardwise.sharding.gradients import Gradients
from shardwise.sharding.one_sided import OneSided, patience_for
from shardwise.sharding.parameter import ShardedParameter, require_same_kind, sharded_parameter
from shardwise.sharding.platform import Platform
from shardwise.sharding.publication import Publication
from shardwise.sharding.scheduler import Budgets, Scheduler
from shardwise.sharding.strangers import Strangers
from shardwise.sharding.tensors.gathered import GatheredTensor, WholeCopy
from shardwise.sharding.unit import Unit
from shardwise.timeline import Timeline


class ShardedModel:
    edits_in_parts = True
    """Each rank may apply an elementwise edit to its own shard."""

    def __init__(
        self,
        platform: Platform,
        groups: ProcessGroups,
        coordinator: Coordinator,
        *,
        budgets: Budgets = Budgets(),  # noqa: B008 (frozen)
        timeline: Timeline | None = None,
        masters_are_visible: bool = False,
    ) -> None:
        self.platform = platform
        self.groups = groups
        self.coordinator: Coordinator = coordinator
        self.job: Coordinator = coordinator
        """Over all stages of a pipeline, where `coordinator` and `groups` cover only this rank's."""
        self.job_groups = groups
        self.timeline = timeline or Timeline(platform.profiler_range)
        self.masters_are_visible = masters_are_visible
        """The script's own optimizer updates the parameters, as under `fully_shard`."""
        self.units: list[Unit] = []
        self.buffers: list[FlatBuffer] = []
        self.parameters: list[ShardedParameter] = []
        self.driver: Driver = Driver(self) if masters_are_visible else Untrained(self)
        self.gradients = Gradients(self)
        self.edits = Edits(self)
        self.strangers = Strangers(platform.module)
        self.one_sided = OneSided(self)
        self.publication = Publication(self)
        self.executor = Executor(self)
        self.scheduler = Scheduler(budgets, self.executor)
        self.optimizer: Optimizer | None = None
        """An engine's."""
        self.addressed: deque[WholeCopy] = deque(maxlen=2)
        """The last whole copies whose addresses the script has asked for."""
        self.in_optimizer_step = False
        self.puts_off_gathers = False
        """Views of weights that are taken now get their memory and values when they are first used."""
        self.update_count = 0
        self._size = 0
        self._ending_backward = False
        self._handed_over: set[ShardedParameter] = set()
        self._closed = False
        coordinator.served_by(self)
        platform.report_to(self)

    def add(self, unit: Unit) -> None:
        """All ranks add the same units in the same order. One may come from a model that this one replaces."""
        unit.model, unit.number = self, len(self.units)
        self.units.append(unit)
        self.scheduler.policies.append(unit.policy)
        self._size += unit.policy.size * unit.reshards
        for buffer in unit.buffers:
            buffer.number = len(self.buffers)
            self.buffers.append(buffer)
        for parameter in unit.parameters:
            parameter.number = len(self.parameters)
            self.parameters.append(parameter)

    def barrier(self, name: str, *, open_to_joined: bool = False, numbers: Sequence[float] = ()) -> None:
        """Wait until all ranks have made the same call, or raise on all if they cannot."""
        self.executor.barrier(Call(Level.COLLECTIVE, name, open_to_joined), numbers)

    def job_barrier(self, name: str) -> None:
        """The same over all stages of a pipeline."""
        self.barrier(name)
        if self.job is not self.coordinator:
            with self.timeline.waiting():
                self.job.wait(Call(Level.COLLECTIVE, name))

    def serve(self, requests: list[Request]) -> None:
        self.executor.serve(requests)

    def answer(self, action: str, **fields: Any) -> Any:
        return self.one_sided.answer(action, **fields)

    @property
    def is_computing(self) -> bool:
        return self.scheduler.in_forward or self.scheduler.in_backward

    def patience(self, numel: float) -> Patience | None:
        """How long to wait for the other ranks before reading so many weights alone. None where all are needed."""
        if self.in_optimizer_step or self._in_backward():
            return None
        if torch.is_grad_enabled() and self.is_computing:
            return patience_for(math.inf)  # they are probably about to train too
        return patience_for(2 * max(numel, self._size * self.is_computing))

    def write_whole(self, parameter: ShardedParameter, whole: torch.Tensor) -> None:
        """Change a sharded parameter to a value that the script has computed from all of it."""
        shard = parameter.weight_shard()
        with self.edits.changing():
            shard.commit(shard.open().copy_(shard.cut.part_of(whole)))
            parameter.refresh_gathered(parameter.spec.box_of(whole))

    # Forward and backward

    def is_computing_with(self, parameter: ShardedParameter) -> bool:
        """Whether an operation on this sharded parameter is part of the model's computation."""
        return self.scheduler.in_forward or self._in_backward() or self.scheduler.is_pinned(parameter.unit.number)

    def borrow(self, parameters: Sequence[ShardedParameter], *, writable: bool) -> list[torch.Tensor]:
        """The full weights of sharded parameters, in the compute dtype, until the views of them are gone."""
        with self.coordinator.lock, internals.without_dispatch_modes():
            if in_backward := self._in_backward():
                self.platform.backward_is_running()
            self.scheduler.borrow(list(dict.fromkeys(p.unit.number for p in parameters)), in_backward=in_backward)
            for parameter in parameters:
                parameter.expects_edits |= writable
            return [parameter.view() for parameter in parameters]

    def refresh_escaped_views(self) -> None:
        """After weights have changed. One rank may read alone here, so no `share` may follow without a barrier."""
        if (self.in_optimizer_step or self.platform.holds_views) and not self.scheduler.in_forward:
            return
        if (stale := [unit.number for unit in self.units if unit.escaped_views.are_stale]) and not self._in_backward():
            with self.coordinator.lock, internals.without_dispatch_modes():
                self.scheduler.borrow(stale, in_backward=False)
                if not self.scheduler.in_forward:
                    self.scheduler.release_idle()

    def begin_backward(self) -> None:
        self.in_optimizer_step = False  # one may have raised, or have called a closure
        self.executor.in_backward = True
        self.addressed.clear()
        self.gradients.before_backward()
        self.driver.backward_started()

    def end_backward(self, *, failed: bool) -> None:
        """Reduce what is left, and serve the other ranks until their backwards have ended too."""
        self._ending_backward = True
        try:
            with internals.without_dispatch_modes():
                self.scheduler.after_backward()
            has_news = self.gradients.await_hooks or self.edits.have_been_made()
            try:
                self.executor.end_backward(f"backward {digest(self.gradients.used())}", has_news=has_news)
                self.gradients.raise_hook_error()
            except BaseException:  # as from a hook, which leaves the gradients incomplete
                self.driver.backward_ended(failed=True)
                raise
            self.driver.backward_ended(failed=failed)
            if self.gradients.observer:
                self.gradients.observer.backward_ended(failed=failed)
            self.gradients.run_post_hooks()
            self.strangers.refuse_gradients()
        finally:
            self._ending_backward = self.executor.in_backward = False

    def confer_after_backward(self) -> None:
        self.gradients.confer()
        self.edits.compare()

    # Weights between steps

    def read(self, parameter: ShardedParameter) -> torch.Tensor:
        """Gather a sharded parameter's box as the script sees it. The other ranks may be anywhere."""
        parameter.unit.refuse_lost_writes()
        if len(parameter.weight_cut().holders) == 1:
            return parameter.weight_cut().gather_box(parameter.weight_shard().read())
        with self.coordinator.lock:
            box = self.executor.read(parameter.number)
            self.scheduler.serve_after_fetch(in_backward=self._in_backward())
        return box

    def assign(self, parameter: ShardedParameter, value: torch.Tensor) -> None:
        """What `data = value` does to a sharded parameter. Views that were taken earlier keep the old values."""
        require_same_kind(parameter.name, parameter.tensor, value)
        self.refuse_tie(parameter, value)
        parameter.fetch_copies()
        parameter.release_weights()
        if not self.is_computing:
            self.scheduler.release_idle()
        parameter.unit.escaped_views.part_from(parameter)
        with torch.no_grad():
            parameter.tensor.data.copy_(value)

    def source_of(self, value: torch.Tensor) -> ShardedParameter | None:
        """The parameter whose memory this tensor is, in the script's eyes."""
        other: ShardedParameter | None
        if isinstance(value, GatheredTensor):
            other = getattr(value.copy_of.shard, "parameter", None) if value.copy_of else None
        elif type(value) is torch.Tensor and value.numel():
            other = next((p for p in self.parameters if p.is_bound and p.view().data_ptr() == value.data_ptr()), None)
        else:
            other = sharded_parameter(value)
        return other

    def refuse_tie(self, parameter: ShardedParameter, value: torch.Tensor) -> None:
        """Raise if `value`, which is about to be copied into `parameter`, is the memory of another one."""
        if (other := self.source_of(value)) and other is not parameter and other.model is self:
            raise UsageError(
                f"{parameter.name}.data was assigned the memory of {other.name}, but sharded parameters cannot share "
                "memory; tie them by assigning one parameter to both modules before sharding, or use copy_"
            )

    def parameter_was_copied(self, name: str, copy: nn.Parameter) -> None:
        """The copy is a plain parameter, and stays one."""

    def publish(self) -> None:
        """After an update, hand each rank's new weights to the ranks that keep them too."""
        for buffer in self.buffers:
            buffer.weights.note_updated()
        self.publication.start()
        self.update_count += 1

    def adopt_edits(self, buffers: Sequence[FlatBuffer] | None = None, *, allow_displaced: bool = False) -> None:
        """Bring masters up to date with whatever the script has written to the weights."""
        self.scheduler.release_idle()
        for unit in self.units:
            unit.refuse_lost_writes()
        for unit in self.units if self.scheduler.has_pins else ():
            unit.adopt_edits()
        for buffer in self.buffers if buffers is None else buffers:
            buffer.weights.adopt_edits_into_masters()
            for parameter in () if allow_displaced else buffer.parameters:
                if parameter.displaced() is not None:  # it may be a moving average that is about to be swapped out
                    raise UsageError(
                        f"{parameter.name}.data has been assigned another tensor since the last update; "
                        "assign the old one back first, or write with copy_"
                    )

    # The end of its life

    def hand_over(self, parameter: ShardedParameter) -> torch.Tensor:
        """Give up a parameter to its next owner, and return its full masters. All ranks call it."""
        value = parameter.full_master()
        self.discard(parameter)
        if len(self._handed_over) == len(self.parameters):
            self.close()
        return value

    def discard(self, parameter: ShardedParameter) -> None:
        parameter.release_weights()
        self.gradients.release_one(parameter)
        self._handed_over.add(parameter)
        if self._handed_over.issuperset(parameter.buffer.parameters):
            parameter.buffer.weights.free()

    def check_open(self) -> None:
        if self._closed:
            raise UsageError("this engine's model has been passed to initialize again; use the new engine")

    def close(self) -> None:
        self._closed = True
        self.platform.unhook()
        self.groups.pool.clear()

    def _in_backward(self) -> bool:
        return self.platform.in_backward() and not self._ending_backward
