"""Train and evaluate. The step number alone decides the examples and the dropout, so a run can resume at any step."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardwise.engine.engine import Engine
from shardwise.finetune.data.store import Store
from shardwise.finetune.data.tokens import TokenStore
from shardwise.finetune.job import Job
from shardwise.finetune.output import Output
from shardwise.finetune.progress import Progress
from shardwise.finetune.tasks import Score, Task


@dataclass
class Record:
    """What the run has done so far. The same on all ranks, but for the time."""

    examples: int = 0
    at_max_length: int = 0
    seconds: float = 0.0
    has_learnt: bool = False
    epoch_loss_sum: float = 0.0
    epoch_targets: int = 0
    epoch_losses: list[float | None] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)


class Stopped(Exception):
    """A rank was asked to stop. Raised on all ranks, between two steps."""


class Loop:
    def __init__(self, job: Job, engine: Engine, task: Task, stop: threading.Event) -> None:
        self._job = job
        self._engine = engine
        self._task = task
        self._stop = stop
        self._output = Output(job.options.output)
        self._record = Record()
        self._saved_step: int | None = None
        self._shuffled: tuple[int, Any] = (-1, None)
        if job.resuming:
            _, state = engine.load_checkpoint(self._output.checkpoints)
            assert state is not None
            self._record, self._saved_step = Record(**state["finetune"]), engine.global_steps
        self._progress = Progress(engine, job.plan.steps)

    def run(self) -> dict[str, Any] | None:
        """Returns the metrics, or None if it was stopped."""
        job, engine = self._job, self._engine
        if job.resuming:
            self._progress.say(f"resuming after step {engine.global_steps}")
        try:
            while True:
                if self._evaluation_is_due():
                    self._evaluate()
                if engine.global_steps >= job.plan.steps:
                    break
                self._train_step()
                if job.options.save_every and engine.global_steps % job.options.save_every == 0:
                    self._save()
        except Stopped:
            if engine.global_steps:
                self._save()
                self._progress.say(f"stopped after step {engine.global_steps}; to go on, add --resume")
            return None
        if self._saved_step is None and engine.global_rank == 0:
            self._output.drop_checkpoints()  # they belong to the run that this one replaces
        return self._metrics()

    def _evaluation_is_due(self) -> bool:
        job, step, done = self._job, self._engine.global_steps, self._record.evaluations
        if job.evaluation is None or (done and done[-1]["step"] == step):
            return False
        if step == 0:  # a new head only guesses, and a run that is cut short should not wait for a baseline
            return not job.classes and not job.plan.cut_short
        return step >= job.plan.steps or (step % job.plan.steps_per_epoch == 0 and not job.plan.cut_short)

    def _train_step(self) -> None:
        job, engine, record = self._job, self._engine, self._record
        started, step, rate = time.monotonic(), engine.global_steps, engine.get_lr()[0]
        examples = self._examples_of(step)
        sums = torch.zeros(3, dtype=torch.float64, device=engine.device)
        engine.train()
        shares = self._shares(examples)
        for number, share in shares:
            torch.manual_seed(int(np.random.SeedSequence([job.options.seed, step, number]).generate_state(1)[0]))
            score = self._score(job.train, share)
            engine.backward(score.objective, weight=score.targets)
            engine.step()
            sums[0] += score.loss.detach().double() * score.targets
            sums[1:] += sums.new_tensor([score.targets, score.at_max_length])
        if engine.global_steps == step:
            engine.flush()
        (loss_sum, targets, at_max_length), stopping = self._add_up(sums)
        seconds = time.monotonic() - started
        self._progress.after_step(loss_sum, targets, rate, len(examples), seconds)
        if at_max_length and not record.at_max_length:
            self._progress.say(f"note: some texts reach {job.max_length} tokens (--max-length), and are cut there")
        record.examples += len(examples)
        record.at_max_length += round(at_max_length)
        record.seconds += seconds
        record.has_learnt |= engine.was_step_applied() and rate > 0
        if step % job.plan.steps_per_epoch == 0:
            record.epoch_loss_sum, record.epoch_targets = 0.0, 0
            record.epoch_losses.append(None)
        if math.isfinite(loss_sum) and targets:
            record.epoch_loss_sum += loss_sum
            record.epoch_targets += round(targets)
            record.epoch_losses[-1] = record.epoch_loss_sum / record.epoch_targets
        if stopping:
            raise Stopped

    def _examples_of(self, step: int) -> Any:
        job = self._job
        epoch, place = divmod(step, job.plan.steps_per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, np.random.default_rng([job.options.seed, epoch]).permutation(job.train.count)
        return self._shuffled[1][place * job.plan.examples_per_step :][: job.plan.examples_per_step]

    def _shares(self, examples: Any) -> list[tuple[int, list[int]]]:
        """This rank's micro-batches, numbered among all ranks'. Every rank gets as many, though some may be empty."""
        engine = self._engine
        rounds = math.ceil(len(examples) / (engine.train_micro_batch_size_per_gpu() * engine.world_size))
        shares = enumerate(share.tolist() for share in np.array_split(examples, rounds * engine.world_size))
        return list(shares)[engine.global_rank :: engine.world_size]

    def _score(self, store: Store | TokenStore, share: Sequence[int]) -> Score:
        if share:
            return self._task.score(self._engine, store, share)
        # Keeps this rank in step with the others, and counts for nothing.
        idle = self._task.score(self._engine, store, [0])
        return Score(idle.objective.nan_to_num(0, 0, 0), 0, idle.correct * 0, 0, 0)

    def _add_up(self, sums: torch.Tensor) -> tuple[list[float], bool]:
        """The sums over ranks, and whether any rank has been asked to stop."""
        row = torch.cat([sums, sums.new_tensor([self._stop.is_set()])])
        dist.all_reduce(row)
        *totals, stopping = row.tolist()
        return totals, stopping > 0

    @torch.no_grad()
    def _evaluate(self) -> None:
        store, engine = self._job.evaluation, self._engine
        assert store
        engine.eval()
        order, size = store.longest_first(), engine.train_micro_batch_size_per_gpu() * engine.world_size
        totals = np.zeros(5)
        for start in range(0, store.count, size):
            [(_, share)] = self._shares(order[start : start + size])
            score = self._score(store, share)
            figures = [float(score.loss) * score.targets, score.targets, int(score.correct), score.at_max_length]
            sums, stopping = self._add_up(torch.tensor([*figures, len(share)], dtype=torch.float64).to(engine.device))
            if stopping:
                raise Stopped
            totals += sums
            self._progress.evaluating(int(totals[-1]), store.count)
        loss_sum, targets, correct, at_max_length, examples = totals.tolist()
        loss = loss_sum / max(1, targets)
        name, value = ("accuracy", correct / examples) if self._job.classes else ("perplexity", _exp(loss))
        self._progress.say(
            f"evaluation after step {engine.global_steps}: loss {loss:.4f}, {name} {value:.4f}, {examples:.0f} examples"
        )
        self._record.evaluations.append(
            {
                "step": engine.global_steps,
                **{key: figure if math.isfinite(figure) else None for key, figure in (("loss", loss), (name, value))},
                "examples": round(examples),
                "examples_at_max_length": round(at_max_length),
            }
        )

    def _save(self) -> None:
        engine = self._engine
        if self._saved_step == engine.global_steps:
            return
        if self._saved_step is None:
            if engine.global_rank == 0:
                self._output.start_checkpoints(self._job.facts)
            dist.barrier()
        engine.save_checkpoint(self._output.checkpoints, client_state={"finetune": asdict(self._record)})
        self._saved_step = engine.global_steps
        self._progress.say(f"saved a checkpoint after step {engine.global_steps}")

    def _metrics(self) -> dict[str, Any]:
        job, engine, record = self._job, self._engine, self._record
        last = record.evaluations[-1] if record.evaluations else {}
        if record.at_max_length:
            self._progress.say(f"{record.at_max_length} of {record.examples} examples reached {job.max_length} tokens")
        if not record.has_learnt:
            self._progress.say("warning: the model is unchanged, as every step overflowed or had a learning rate of 0")
        return {
            "task": "text-classification" if job.classes else "text-generation",
            "model": job.options.model,
            "ranks": engine.world_size,
            "steps": engine.global_steps,
            "skipped_steps": engine.skipped_steps,
            "train_examples": record.examples,
            "train_examples_at_max_length": record.at_max_length,
            "train_seconds": record.seconds,
            "samples_per_second": record.examples / record.seconds,
            "train_loss": record.epoch_losses[-1],
            **{f"eval_{name}": value for name, value in last.items() if name != "step"},
            "epoch_losses": record.epoch_losses,
            "evaluations": record.evaluations,
            "seed": job.options.seed,
            "max_length": job.max_length,
            "config": job.config,
        }


def _exp(value: float) -> float:
    return math.exp(value) if value < 700 else math.inf
