"""Run micro-batches through the stages of a `PipelineModule`."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from shardwise.distributed.coordinator import Call, Level
from shardwise.engine.backward import BackwardDriver
from shardwise.engine.compute import Compute
from shardwise.errors import NonFiniteGradientsError, UsageError
from shardwise.offload.plan import OffloadPlan
from shardwise.optim.clipping import sum_of_squares
from shardwise.optim.window import StepStatistics
from shardwise.parallel.pipeline.link import Link, map_tensors, tensors_of
from shardwise.parallel.pipeline.module import PipelineModule
from shardwise.parallel.pipeline.schedule import Pass, Tick, evaluation_ticks, training_ticks
from shardwise.parallel.pipeline.ties import Ties
from shardwise.sharding.model import ShardedModel

_END_OF_FORWARD = Call(Level.COLLECTIVE, "the end of a pipeline stage's forward")
_HAS_DATA, _RAN_OUT, _HAS_NO_ITERATOR = range(3)


class PipelineRunner:
    """One rank's part in `train_batch` and `eval_batch`."""

    def __init__(
        self,
        module: PipelineModule,
        model: ShardedModel,
        compute: Compute,
        offload: OffloadPlan,
        link: Link,
        ties: Ties,
        schedule: str,
    ) -> None:
        self._module, self._model, self._compute, self._offload = module, model, compute, offload
        self._link, self._ties = link, ties
        self._stage, self._last_chunk = module.stage_id, len(module.stage_of_chunk) - 1
        self._training_ticks = functools.cache(functools.partial(training_ticks, schedule, module.stage_of_chunk))
        self.is_first, self.is_last = 0 in module.chunks, self._last_chunk in module.chunks
        self.batches: Iterator[Any] | None = None
        self.all_stages_read = False
        """Also those that need no data, so that the engine's own loader is at the same place on all."""
        self.batch_fn: Callable[[Any], Any] | None = None
        self.loss: float | None = None
        """Of the last update."""

    def read(self, call: str, batches: Iterator[Any] | None, count: int, *, everywhere: bool = False) -> list[Any]:
        """This rank's micro-batches. If any rank lacks one, all raise, and can go on with other data."""
        taken, state = [], _HAS_DATA
        if self.is_first or self.is_last or everywhere:
            with self.failing_together():
                taken = [self._pair(batch) for batch in itertools.islice(batches or (), count)]
            state = _HAS_NO_ITERATOR if batches is None else _RAN_OUT if len(taken) < count else _HAS_DATA
        self._model.job_barrier(f"{call} of {count} micro-batch(es)")
        states = self._model.job.share(torch.tensor([state], device="cpu")).flatten().tolist()
        if _HAS_NO_ITERATOR in states:
            raise UsageError(f"{call} needs data_iter on the first and last stages, or initialize(training_data=)")
        if _RAN_OUT in states:
            raise StopIteration(f"{call} needs {count} micro-batch(es), but rank {states.index(_RAN_OUT)} has fewer")
        return taken

    def train(self, batches: Sequence[Any], count: int, driver: BackwardDriver, forward: Callable[..., Any]) -> None:
        """All forwards and backwards of one update. `forward` is the engine's."""
        ticks = self._training_ticks(count, self._stage)
        final = [tick.work for tick in ticks if tick.work][-1]
        self._ties.note_edits()
        awaiting: dict[Pass, tuple[list[torch.Tensor], Any]] = {}

        def run(work: Pass, received: Any) -> Any:
            if not work.is_backward:
                leaves = [tensor for tensor in tensors_of(received) if tensor.requires_grad]
                outputs = self._forward(work, received, batches, forward)
                if work.chunk == self._last_chunk:
                    outputs = self._loss(outputs, batches[work.micro_batch])
                awaiting[work] = leaves, outputs
                return outputs
            leaves, outputs = awaiting.pop(work._replace(is_backward=False))
            driver.boundary_override = work == final
            with self._model.timeline.phase("backward"), self._compute.matmul():
                if work.chunk == self._last_chunk:
                    driver.run(outputs, retain_graph=False, scale_wrt_gas=True, weight=None)
                else:
                    roots = [tensor for tensor in tensors_of(outputs) if tensor.requires_grad]
                    driver.resume(roots, received, counts=work.chunk == self._module.chunks[-1])
            return [leaf.grad for leaf in leaves]

        self._follow(ticks, run)

    def evaluate(
        self, batches: Sequence[Any], count: int, forward: Callable[..., Any], *, compute_loss: bool
    ) -> tuple[list[Any], Any]:
        """On the last stage, each micro-batch's loss or else its outputs, and the last one's outputs."""
        results, outputs = [], None

        def run(work: Pass, received: Any) -> Any:
            nonlocal outputs
            value = self._forward(work, received, batches, forward)
            if work.chunk == self._last_chunk:
                outputs = value
                results.append(self._loss(value, batches[work.micro_batch]) if compute_loss else value)
            return value

        self._follow(evaluation_ticks(self._module.stage_of_chunk, count, self._stage), run)
        return results, outputs

    def mean(self, results: Sequence[Any], *, to_all_stages: bool) -> Any:
        """Of what `evaluate` has returned, over micro-batches and pipelines."""
        mean, last = None, self._module.stage_of_chunk[-1]
        if self.is_last:
            self._model.barrier("the end of eval_batch")
            columns = zip(*map(tensors_of, results), strict=True)
            means = (self._model.groups.mean(torch.stack(column).float().mean(0)) for column in columns)
            mean = map_tensors(lambda _: next(means), results[0])
        others = [stage for stage in range(self._module.num_stages) if stage != last]
        return self._link.broadcast(mean, last, others) if to_all_stages else mean

    @contextlib.contextmanager
    def updating(self, driver: BackwardDriver) -> Iterator[None]:
        """Around the update and its barrier, which may already measure the gradients."""
        if self._ties:
            with self._model.timeline.phase("update"):
                self._model.gradients.send()
                self._model.barrier("the sum of tied gradients")
                self._ties.add_gradients(self._link, driver.optimizer)
        yield
        self._ties.note_update()

    def add_stages(self, stage: StepStatistics) -> StepStatistics:
        """The statistics of the whole job, from those of this rank's stage."""
        place, device = self._model.coordinator.rank, self._model.groups.device
        surplus = self._ties.surplus_squares(lambda g: float(sum_of_squares([g], device, self._offload.pipeline)))
        row = [0.0 if place else stage.sum_of_squares, -surplus, stage.loss is not None, stage.loss or 0.0]
        row += [place in stage.ranks_with_bad_loss, stage.request]
        with self._model.timeline.waiting():
            table = self._model.job.share(torch.tensor(row, dtype=torch.float64, device="cpu"))
        squares, corrections, have_loss, losses, bad_losses, requests = table.T.tolist()
        self.loss = losses[have_loss.index(1)] if any(have_loss) else None
        return dataclasses.replace(
            stage,
            sum_of_squares=abs(sum(squares) + sum(corrections)),
            loss=self.loss,
            ranks_with_bad_loss=[rank for rank, is_bad in enumerate(bad_losses) if is_bad],
            request=int(max(requests)),
        )

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """After an error here, the other ranks' waits for this one fail at once."""
        shared = None
        with self._model.job.counted_on(), self._model.coordinator.counted_on():
            try:
                yield
            except NonFiniteGradientsError as error:  # every rank raises it
                shared = error
        if shared:
            raise shared

    def _follow(self, ticks: Iterable[Tick], run: Callable[[Pass, Any], Any]) -> None:
        inbox: dict[Pass, Any] = {}
        for tick in ticks:
            outgoing = []
            if work := tick.work:
                result, consumer = run(work, inbox.pop(work, None)), work.consumer
                if consumer.chunk in self._module.chunks:
                    inbox[consumer] = map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad), result)
                elif 0 <= consumer.chunk <= self._last_chunk:
                    outgoing.append((self._module.stage_of_chunk[consumer.chunk], result))
                del result
                if not work.is_backward:  # a rank that waits for another stage serves no weights to its own
                    with self._model.timeline.waiting():
                        self._model.coordinator.wait(_END_OF_FORWARD)
            with self._model.timeline.waiting():
                values = self._link.trade(outgoing, [sender for sender, _ in tick.arrivals])
            inbox.update(zip((consumer for _, consumer in tick.arrivals), values, strict=True))
        with self._model.timeline.waiting():
            self._link.flush()

    def _forward(self, work: Pass, received: Any, batches: Sequence[Any], forward: Callable[..., Any]) -> Any:
        # Copies, since the first layer may work in place.
        if work.chunk == 0:
            return forward(self._on_device(batches[work.micro_batch][0], copy=True), chunk=0)
        with self._model.timeline.phase("forward"), self._compute.autocast():
            return self._module(map_tensors(torch.clone, received), chunk=work.chunk)

    def _loss(self, outputs: Any, batch: Any) -> Any:
        if self._module.loss_fn is None:
            return outputs
        with self._model.timeline.phase("forward"), self._compute.autocast():
            return self._module.loss_fn(outputs, self._on_device(batch[1], copy=False))

    def _pair(self, batch: Any) -> Any:
        batch = self.batch_fn(batch) if self.batch_fn else batch
        if not isinstance(batch, tuple | list) or len(batch) < 1 + (self._module.loss_fn is not None):
            raise UsageError(f"a micro-batch must be a pair of inputs and labels, not this {type(batch).__name__}")
        return batch

    def _on_device(self, value: Any, *, copy: bool) -> Any:
        value = tuple(value) if isinstance(value, list) else value  # a loader turns a sample's tuple into a list
        return map_tensors(lambda tensor: tensor.detach().to(self._link.device, copy=copy), value)
