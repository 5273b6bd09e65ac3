"""Carries out the scheduler's actions, in the order that all ranks agree on."""

import itertools
from collections.abc import Iterator, Sequence
from enum import IntEnum

from shardwise.distributed.coordinator import Call, Coordinator, Level, Request
from shardwise.distributed.pool import BufferPool
from shardwise.distributed.transports import Transfer, finish
from shardwise.errors import RankMismatchError
from shardwise.sharding.flat_gradients import FlatGradients
from shardwise.sharding.scheduler import Ending, Phase
from shardwise.sharding.unit import FlatBuffer, Unit
from shardwise.timeline import Timeline


class _Action(IntEnum):
    """In serving order: no prefetch gets ahead of a gather that some rank's compute is waiting for."""

    UNSHARD = 0
    PREFETCH = 1
    SCATTER = 2
    AVERAGE_REPLICAS = 3
    DRAIN = 4


class Sync(IntEnum):
    """How far a unit's gradients travel during backward."""

    NONE = 0
    SHARDS = 1
    REPLICAS = 2


_DONE = object()


class Executor:
    def __init__(self, coordinator: Coordinator, pool: BufferPool, timeline: Timeline) -> None:
        self.sync: list[Sync] = []
        self._units: list[Unit] = []
        self._buffers: list[tuple[Unit, FlatBuffer]] = []
        self._numbers: dict[FlatBuffer, int] = {}
        self._coordinator = coordinator
        self._pool = pool
        self._timeline = timeline
        self._wanted: Sequence[int] = ()
        self._phase: Phase = "on_demand"
        # Reductions advance only while a round is served. Their later messages then start in one order on all ranks.
        self._reductions: dict[FlatGradients, Iterator[None]] = {}
        coordinator.served_by(self)

    def add(self, unit: Unit) -> None:
        self.sync.append(Sync.REPLICAS)
        self._units.append(unit)
        for buffer in unit.buffers:
            self._numbers[buffer] = len(self._buffers)
            self._buffers.append((unit, buffer))

    def unshard(self, unit: int, phase: Phase) -> None:
        if not self._units[unit].buffers:
            return
        with self._timeline.range(f"{phase} unshard:{self._units[unit].name}"):
            if self._units[unit].bound:
                return
            self._gather(_Action.UNSHARD, [unit], phase)
            with self._timeline.waiting():
                self._units[unit].finish_gather()
            if phase != "on_demand":
                self._units[unit].bind()

    def prefetch(self, units: Sequence[int], phase: Phase) -> None:
        if not all(self._units[unit].present for unit in units):
            self._gather(_Action.PREFETCH, units, phase)

    def reshard(self, unit: int) -> None:
        if self._units[unit].buffers and self._units[unit].present:
            with self._timeline.range(f"reshard:{self._units[unit].name}"):
                self._units[unit].reshard(self._pool)

    def is_viewed(self, unit: int) -> bool:
        return self._units[unit].viewed

    def reduce(self, units: Sequence[int], sync: Sync | None = None) -> None:
        for unit in units:
            reach = self.sync[unit] if sync is None else sync
            requests: list[Request] = []
            for buffer in self._units[unit].buffers:
                gradients, number = buffer.gradients, self._numbers[buffer]
                if reach >= Sync.SHARDS and gradients.has_local:
                    requests.append((_Action.SCATTER, number))
                stale = gradients.has_local or gradients.replicas_differ
                if reach == Sync.REPLICAS and buffer.placement.replicas > 1 and stale:
                    requests.append((_Action.AVERAGE_REPLICAS, number))
            self._request(requests)

    def serve_others(self, ending: Ending) -> None:
        if ending == "backward" and self._reductions:
            self._request([(_Action.DRAIN, 0)])
        self._wait(Call(Level[ending.upper()], ending))

    def barrier(self, call: Call) -> Call:
        """Wait for all ranks to make this call. No reduction is in flight afterwards."""
        try:
            met = self._wait(call)
        except RankMismatchError:
            self._drain()
            raise
        self._drain()
        for _, buffer in self._buffers:
            buffer.gradients.wait_until_parked()
        return met

    def _gather(self, action: _Action, units: Sequence[int], phase: Phase) -> None:
        self._wanted, self._phase = [unit for unit in units if not self._units[unit].present], phase
        try:
            self._request([(action, unit) for unit in self._wanted])
        finally:
            self._wanted = ()

    def _request(self, requests: Sequence[Request]) -> None:
        if requests:
            with self._timeline.waiting():
                self._coordinator.request(requests)

    def _wait(self, call: Call) -> Call:
        with self._timeline.waiting():
            return self._coordinator.wait(call)

    def serve(self, requests: list[Request]) -> None:
        for_others: list[Transfer] = []
        gathered = set()
        earlier = list(self._reductions)
        for action, number in requests:
            if action <= _Action.PREFETCH and number not in gathered:
                gathered.add(number)
                for_others += self._start_gather(number, prefetch=action == _Action.PREFETCH)
            elif action in (_Action.SCATTER, _Action.AVERAGE_REPLICAS):
                self._start_reduction(number, scatter=action == _Action.SCATTER)
        if any(action == _Action.DRAIN for action, _ in requests):
            self._drain()
        elif any(action > _Action.PREFETCH for action, _ in requests):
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
        unit, buffer = self._buffers[number]
        gradients = buffer.gradients
        with self._timeline.range(f"reduce:{unit.name}"):
            while scatter and gradients in self._reductions:
                self._advance(gradients)
            transfer = gradients.scatter() if scatter else gradients.average_replicas()
            if gradients in self._reductions:
                self._reductions[gradients] = itertools.chain(self._reductions[gradients], transfer)
            else:
                self._reductions[gradients] = transfer
                self._advance(gradients)

    def _advance(self, gradients: FlatGradients) -> None:
        if gradients in self._reductions and next(self._reductions[gradients], _DONE) is _DONE:
            del self._reductions[gradients]

    def _drain(self) -> None:
        with self._timeline.waiting():
            while self._reductions:
                for gradients in list(self._reductions):
                    self._advance(gradients)
