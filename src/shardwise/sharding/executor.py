"""Carries out the scheduler's actions, in the order that all ranks agree on."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

import torch

from shardwise.distributed.coordinator import Call, Level, Request
from shardwise.distributed.messages import Pass
from shardwise.distributed.streams import Transfer, finish
from shardwise.distributed.watchdog import Patience
from shardwise.errors import RankMismatchError
from shardwise.offload import disk
from shardwise.sharding.flat_buffer import FlatBuffer
from shardwise.sharding.flat_gradients import FlatGradients
from shardwise.sharding.scheduler import Ending, Phase
from shardwise.sharding.unit import Sync, UnitState

if TYPE_CHECKING:
    from shardwise.sharding.model import ShardedModel


class _Action(IntEnum):
    """In serving order: no prefetch gets ahead of a gather that some rank's compute is waiting for."""

    UNSHARD = 0
    PREFETCH = 1
    READ = 2
    SCATTER = 3
    AVERAGE_REPLICAS = 4
    AVERAGE_ROWS = 5
    """Its number is that of the buffer, times `_EXPONENTS`, plus the binary logarithm of the rows to make room for."""
    DRAIN = 6


_DONE = object()
_EXPONENTS = 32


class Executor:
    def __init__(self, model: "ShardedModel") -> None:
        self._units, self._buffers, self._parameters = model.units, model.buffers, model.parameters
        self._model = model
        self._coordinator = model.coordinator
        self._pool, self._streams = model.groups.pool, model.groups.streams
        self._publication = model.publication
        self._timeline = model.timeline
        self.in_backward = False
        self._wanted: Sequence[int] = ()
        self._phase: Phase = "on_demand"
        self._last_gathered: int | None = None
        self._gathered_after: dict[tuple[Phase, int | None], int] = {}
        self._read: dict[int, torch.Tensor | None] = {}
        # Reductions advance only while a round is served. Their later messages then start in one order on all ranks.
        self._reductions: dict[FlatGradients, Iterator[None]] = {}

    def unshard(self, unit: int, phase: Phase) -> None:
        if not self._units[unit].buffers:
            return
        with self._timeline.range(f"{phase} unshard:{self._units[unit].name}"):
            if self._units[unit].state is UnitState.UNSHARDED:
                return
            self._gather(_Action.UNSHARD, [unit], phase)
            with self._timeline.waiting():
                self._units[unit].finish_gather()
            if phase != "on_demand":
                self._units[unit].bind()

    def prefetch(self, units: Sequence[int], phase: Phase) -> None:
        if phase != "pinned":  # a gather that does not run beside the computation would only take memory sooner
            units = [unit for unit in units if not any(map(_gathers_at_once, self._units[unit].buffers))]
        self._gather(_Action.PREFETCH, units, phase)

    def read(self, parameter: int) -> torch.Tensor:
        """Gather one parameter, in the dtype that the script sees."""
        self._read[parameter] = None
        wanted = self._parameters[parameter]
        try:
            self._request([(_Action.READ, parameter)], self._model.patience(wanted.spec.local_numel))
        finally:
            box = self._read.pop(parameter)
        return self._model.one_sided.read_parameter(wanted) if box is None else box

    def adopt_edits(self, unit: int) -> None:
        self._units[unit].adopt_edits()

    def unbind(self, unit: int) -> None:
        self._units[unit].unbind()

    def reshard(self, unit: int) -> None:
        if self._units[unit].reshards and self._units[unit].state is not UnitState.SHARDED:
            with self._timeline.range(f"reshard:{self._units[unit].name}"):
                self._units[unit].reshard(self._pool)

    def is_viewed(self, unit: int) -> bool:
        return self._units[unit].viewed

    def reduce(self, units: Sequence[int], sync: Sync | None = None) -> None:
        for unit in units:
            reach = self._units[unit].sync if sync is None else sync
            requests: list[Request] = []
            for buffer in self._units[unit].buffers:
                gradients, number = buffer.gradients, buffer.number
                if reach >= Sync.SHARDS and gradients.has_local:
                    requests.append((_Action.SCATTER, number))
                elif reach >= Sync.SHARDS and gradients.rows:
                    exponent = gradients.rows.capacity.bit_length() - 1
                    requests.append((_Action.AVERAGE_ROWS, number * _EXPONENTS + exponent))
                stale = gradients.has_local or gradients.replicas_differ
                if reach == Sync.REPLICAS and buffer.placement.replicas > 1 and stale:
                    requests.append((_Action.AVERAGE_REPLICAS, number))
            self._request(requests)

    def reduce_on_all_ranks(self, buffers: Iterable[FlatBuffer]) -> None:
        """Average these at once, without a round. All ranks must be here, with the same buffers."""
        for buffer in buffers:
            self._start_reduction(buffer.number, scatter=True)
            if buffer.placement.replicas > 1:
                self._start_reduction(buffer.number, scatter=False)
        self._drain()

    def serve_others(self, ending: Ending) -> None:
        if not self._coordinator.is_alone:
            self._wait(Call(Level[ending.upper()], ending), self._model.patience(math.inf))  # they were here just now

    def end_backward(self, outcome: str, *, has_news: bool) -> None:
        if self._reductions:
            self._request([(_Action.DRAIN, 0)])
        self.in_backward = False
        self._wait(Call(Level.BACKWARD, outcome, has_news=has_news))
        if self._reductions:  # those of a recording that no rank has followed
            self._request([(_Action.DRAIN, 0)])

    @property
    def is_reducing(self) -> bool:
        return bool(self._reductions)

    def barrier(self, call: Call, numbers: Sequence[float] = ()) -> Call:
        """Wait for all ranks to make this call. No reduction or copy is in flight afterwards."""
        self._publication.finish()
        try:
            met = self._wait(call, None, numbers)
        except RankMismatchError:
            self._drain()
            raise
        self._drain()
        self._streams.host_waits_for_copies()
        return met

    def _gather(self, action: _Action, units: Sequence[int], phase: Phase) -> None:
        for unit in units:
            self._units[unit].refuse_lost_writes()
        self._wanted, self._phase = [unit for unit in units if not self._units[unit].present], phase
        try:
            if self._wanted:
                size = sum(self._units[unit].policy.size for unit in self._wanted)
                self._request([(action, unit) for unit in self._wanted], self._model.patience(size))
        finally:
            wanted, self._wanted = self._wanted, ()
        for unit in wanted:
            if not self._units[unit].present:
                self._units[unit].gather_alone(self._pool)
            self._read_ahead(unit, phase)

    def _read_ahead(self, unit: int, phase: Phase) -> None:
        """A gather from disk makes the host wait, so the one that came next last time is asked of the kernel now."""
        self._gathered_after[phase, self._last_gathered], self._last_gathered = unit, unit
        if (following := self._gathered_after.get((phase, unit))) is not None:
            for buffer in self._units[following].buffers:
                if buffer.weights.is_on_disk:
                    disk.expect(buffer.weights.shard)

    def _request(self, requests: Sequence[Request], patience: Patience | None = None) -> None:
        if requests:
            with self._timeline.waiting():
                self._coordinator.request(requests, patience, self._pass(patience))

    def _wait(self, call: Call, patience: Patience | None = None, numbers: Sequence[float] = ()) -> Call:
        with self._timeline.waiting():
            return self._coordinator.wait(call, patience, self._pass(patience) if patience else Pass.NONE, numbers)

    def _pass(self, patience: Patience | None) -> Pass:
        if patience is None:
            return Pass.BACKWARD if self.in_backward else Pass.NONE
        return Pass.FORWARD if torch.is_grad_enabled() and self._model.platform.module.training else Pass.EVALUATION

    def serve(self, requests: list[Request]) -> None:
        for_others: list[Transfer] = []
        gathered = set()
        earlier = list(self._reductions)
        for action, number in requests:
            if action <= _Action.PREFETCH and number not in gathered:
                gathered.add(number)
                for_others += self._start_gather(number, prefetch=action == _Action.PREFETCH)
            elif action == _Action.READ:
                parameter = self._parameters[number]
                box = parameter.weight_cut().gather_box(parameter.weight_shard().read(serving=True))
                self._read.update({number: box} if number in self._read else {})
            elif action in (_Action.SCATTER, _Action.AVERAGE_REPLICAS):
                self._start_reduction(number, scatter=action == _Action.SCATTER)
            elif action == _Action.AVERAGE_ROWS:
                self._average_rows(*divmod(number, _EXPONENTS))
        if any(action == _Action.DRAIN for action, _ in requests):
            self._drain()
        elif any(action > _Action.READ for action, _ in requests):
            for gradients in earlier:
                self._advance(gradients)
        for transfer in for_others:
            finish(transfer)

    def _start_gather(self, number: int, *, prefetch: bool) -> list[Transfer]:
        unit = self._units[number]
        keep = number in self._wanted and not unit.present
        if keep and not prefetch:
            return unit.start_gather(self._pool, keep=True)
        with self._timeline.range(f"{self._phase} prefetch:{unit.name}" if keep else f"serve:{unit.name}"):
            return unit.start_gather(self._pool, keep=keep)

    def _start_reduction(self, number: int, *, scatter: bool) -> None:
        buffer = self._buffers[number]
        buffer.start_training()  # another rank may be the first to have unfrozen it
        unit, gradients = buffer.parameters[0].unit, buffer.gradients
        with self._timeline.range(f"reduce:{unit.name}"):
            while scatter and gradients in self._reductions:
                self._advance(gradients)
            transfer = self._streams.overlapped(gradients.scatter() if scatter else gradients.average_replicas())
            if gradients in self._reductions:
                self._reductions[gradients] = itertools.chain(self._reductions[gradients], transfer)
            else:
                self._reductions[gradients] = transfer
                self._advance(gradients)

    def _average_rows(self, number: int, exponent: int) -> None:
        buffer = self._buffers[number]
        buffer.start_training()
        with self._timeline.range(f"reduce:{buffer.parameters[0].unit.name}"):
            while buffer.gradients in self._reductions:
                self._advance(buffer.gradients)
            buffer.gradients.average_rows(1 << exponent)

    def _advance(self, gradients: FlatGradients) -> None:
        if gradients in self._reductions and next(self._reductions[gradients], _DONE) is _DONE:
            del self._reductions[gradients]

    def _drain(self) -> None:
        with self._timeline.waiting():
            while self._reductions:
                for gradients in list(self._reductions):
                    self._advance(gradients)


def _gathers_at_once(buffer: FlatBuffer) -> bool:
    size = len(buffer.layout.whole) * buffer.storage.dtypes.compute.itemsize
    return buffer.gather_over is not None and buffer.gather_over.ends_at_once(size)
