"""What each stage computes and exchanges, in the order of a schedule of `torch.distributed.pipelining`.

torch's own runtime is not used: it fixes shapes at the first step, and scales and assigns `grad` itself.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwise.errors import ConfigError
from shardwise.torch_internals import pipeline_order


class Pass(NamedTuple):
    """The forward or backward of one micro-batch through one chunk."""

    chunk: int
    micro_batch: int
    is_backward: bool = False

    @property
    def consumer(self) -> "Pass":
        """The one that takes its result, unless it is at an end of the model."""
        return self._replace(chunk=self.chunk + (-1 if self.is_backward else 1))


@dataclass(frozen=True)
class Tick:
    """A stage computes, and then trades results with other stages.

    Both ends of a message have it in the same tick, so sends that block, as NCCL's do, cannot deadlock.
    """

    work: Pass | None
    arrivals: Sequence[tuple[int, Pass]]
    """Each sending stage, and the pass here that its message is for."""


def training_ticks(schedule: str, stage_of_chunk: Sequence[int], micro_batches: int, stage: int) -> list[Tick]:
    stages, chunks = max(stage_of_chunk) + 1, len(stage_of_chunk)
    if schedule == "1F1B" and micro_batches < stages:  # torch refuses so few, and they never leave the warm-up
        schedule = "GPipe"
    try:
        order = pipeline_order(schedule, stages, chunks // stages, micro_batches)
    except ValueError as error:
        raise ConfigError(
            f"pipeline.schedule {schedule} cannot run gradient_accumulation_steps {micro_batches}: {error}"
        ) from None
    return _ticks(list(map(_passes, order)), stage_of_chunk, stage)


def evaluation_ticks(stage_of_chunk: Sequence[int], micro_batches: int, stage: int) -> list[Tick]:
    passes = [Pass(chunk, number) for chunk in range(len(stage_of_chunk)) for number in range(micro_batches)]
    passes.sort(key=lambda each: each.chunk + each.micro_batch)
    stages = range(max(stage_of_chunk) + 1)
    return _ticks([[each for each in passes if stage_of_chunk[each.chunk] == s] for s in stages], stage_of_chunk, stage)


def _passes(actions: Sequence[tuple[int, str, int]]) -> list[Pass]:
    """A backward for inputs ("I") runs whole, which leaves nothing for the one for weights."""
    passes, forwards = [], Counter[int]()
    for chunk, kind, number in actions:
        if kind == "F":  # counted here, since torch's 1F1B numbers those of the last stage from 1
            passes.append(Pass(chunk, forwards[chunk]))
            forwards[chunk] += 1
        elif kind in ("B", "I"):
            passes.append(Pass(chunk, number, is_backward=True))
    return passes


def _ticks(orders: Sequence[Sequence[Pass]], stage_of_chunk: Sequence[int], stage: int) -> list[Tick]:
    """In each tick, every stage whose next pass has its input runs it."""
    queues, chunks = list(map(deque, orders)), range(len(stage_of_chunk))
    ready = {each for order in orders for each in order if each.chunk == (chunks[-1] if each.is_backward else 0)}
    ticks = []
    while any(queues):
        running = {number: queue.popleft() for number, queue in enumerate(queues) if queue and queue[0] in ready}
        assert running, "the schedule waits for itself"
        results = [(number, each.consumer) for number, each in running.items() if each.consumer.chunk in chunks]
        ready.update(consumer for _, consumer in results)
        arrivals = [(sender, each) for sender, each in results if stage_of_chunk[each.chunk] == stage != sender]
        ticks.append(Tick(running.get(stage), arrivals))
    return ticks
