"""Train and evaluate. The step number alone decides the examples and the dropout, so a run can resume at any step."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardwise.engine.engine import Engine
from shardwise.finetune.best import Best
from shardwise.finetune.data.store import Store
from shardwise.finetune.data.tokens import TokenStore
from shardwise.finetune.job import Job
from shardwise.finetune.output import PLOT, Output, replace_folder
from shardwise.finetune.plot import plot_losses
from shardwise.finetune.progress import Progress
from shardwise.finetune.tasks import Score, Task


@dataclass
class Record:
    """What the run has done so far. The same on all ranks, but for the time."""

    examples: int = 0
    tokens: int = 0
    at_max_length: int = 0
    seconds: float = 0.0
    has_learnt: bool = False
    epoch_loss_sum: float = 0.0
    epoch_targets: int = 0
    epoch_losses: list[float | None] = field(default_factory=list)
    step_losses: list[float] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)


class Stopped(Exception):
    """A rank was asked to stop. Raised on all ranks, between two steps."""


class Loop:
    def __init__(
        self, job: Job, engine: Engine, task: Task, stop: threading.Event, write_model: Callable[[Path], None]
    ) -> None:
        """All ranks call `write_model` with a folder, which it replaces."""
        self._job = job
        self._engine = engine
        self._task = task
        self._stop = stop
        self._output = Output(job.options.output)
        self._write_model = write_model
        self._best = Best(self._output.checkpoints, write_model, resuming=job.resuming)
        self._has_own_checkpoints = job.resuming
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
        return self._metrics()

    def publish(self, metrics: dict[str, Any]) -> None:
        output, record, is_first = self._output, self._record, self._engine.global_rank == 0
        if not self._best.evaluation:
            self._write_model(output.draft)
        elif is_first:
            replace_folder(output.draft, self._best.model)
        if is_first:
            plot_losses(metrics["steps"], record.step_losses, record.evaluations, output.draft / PLOT)
            if self._saved_step is None:
                output.drop_checkpoints()  # those of the run that this one replaces, or only the best model's copy
            output.publish(metrics)

    def _evaluation_is_due(self) -> bool:
        job, step, done = self._job, self._engine.global_steps, self._record.evaluations
        if job.evaluation is None or (done and done[-1]["step"] == step):
            return False
        if step == 0:  # a new head only guesses, and a run that is cut short should not wait for a baseline
            return not job.classes and not job.plan.cut_short
        if job.options.eval_every:
            return step >= job.plan.steps or step % job.options.eval_every == 0
        return step >= job.plan.steps or (step % job.plan.steps_per_epoch == 0 and not job.plan.cut_short)

    def _train_step(self) -> None:
        job, engine, record = self._job, self._engine, self._record
        started, step, rate = time.monotonic(), engine.global_steps, engine.get_lr()[0]
        examples = self._examples_of(step)
        sums = torch.zeros(4, dtype=torch.float64, device=engine.device)
        engine.train()
        shares = self._shares(examples)
        for number, share in shares:
            torch.manual_seed(int(np.random.SeedSequence([job.options.seed, step, number]).generate_state(1)[0]))
            score = self._score(job.train, share)
            engine.backward(score.objective, weight=score.targets)
            engine.step()
            sums[0] += score.loss.detach().double() * score.targets
            sums[1:] += sums.new_tensor([score.targets, score.at_max_length, score.tokens])
        if engine.global_steps == step:
            engine.flush()
        (loss_sum, targets, at_max_length, tokens), stopping = self._add_up(sums)
        seconds = time.monotonic() - started
        self._progress.after_step(loss_sum, targets, rate, len(examples), round(tokens), seconds)
        if at_max_length and not record.at_max_length:
            self._progress.say(f"note: some texts reach {job.max_length} tokens (--max-length), and are cut there")
        record.examples += len(examples)
        record.tokens += round(tokens)
        record.step_losses.append(loss_sum / targets if targets else math.nan)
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
        engine, group = self._engine, self._engine.sequence_group
        rounds = math.ceil(len(examples) / (engine.train_micro_batch_size_per_gpu() * group.data_size))
        shares = enumerate(share.tolist() for share in np.array_split(examples, rounds * group.data_size))
        return list(shares)[group.data_rank :: group.data_size]

    def _score(self, store: Store | TokenStore, share: Sequence[int]) -> Score:
        if share:
            return self._task.score(self._engine, store, share)
        # Keeps this rank in step with the others, and counts for nothing.
        idle = self._task.score(self._engine, store, [0])
        return Score(idle.objective.nan_to_num(0, 0, 0), 0, idle.correct * 0, 0, 0)

    def _add_up(self, sums: torch.Tensor) -> tuple[list[float], bool]:
        """The sums over batches, and whether any rank has been asked to stop."""
        sums = torch.zeros_like(sums) if self._engine.sequence_group.rank else sums
        row = torch.cat([sums, sums.new_tensor([self._stop.is_set()])])
        dist.all_reduce(row)
        *totals, stopping = row.tolist()
        return totals, stopping > 0

    @torch.no_grad()
    def _evaluate(self) -> None:
        store, engine = self._job.evaluation, self._engine
        assert store
        engine.eval()
        order, size = store.longest_first(), engine.train_micro_batch_size_per_gpu() * engine.sequence_group.data_size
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
        if self._job.options.keep_best and self._best.is_beaten_by(self._record.evaluations[-1]):
            self._own_checkpoints()
            self._best.replace(self._record.evaluations[-1])

    def _own_checkpoints(self) -> None:
        if not self._has_own_checkpoints:
            if self._engine.global_rank == 0:
                self._output.start_checkpoints(self._job.facts)
            dist.barrier()
            self._has_own_checkpoints = True

    def _save(self) -> None:
        engine = self._engine
        if self._saved_step == engine.global_steps:
            return
        self._own_checkpoints()
        engine.save_checkpoint(
            self._output.checkpoints,
            client_state={"finetune": asdict(self._record)},
            exclude_frozen_parameters=self._job.options.lora is not None,
        )
        self._saved_step = engine.global_steps
        self._progress.say(f"saved a checkpoint after step {engine.global_steps}")

    def _metrics(self) -> dict[str, Any]:
        job, engine, record = self._job, self._engine, self._record
        best = self._best.evaluation
        of_output = best or (record.evaluations[-1] if record.evaluations else {})
        if best:
            self._progress.say(f"keeping the model of step {best['step']}, whose held-out loss was {best['loss']:.4f}")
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
            "train_tokens": record.tokens,
            "tokens_per_second": record.tokens / record.seconds,
            "train_loss": record.epoch_losses[-1],
            **{f"eval_{name}": value for name, value in of_output.items() if name != "step"},
            **({"best_step": best["step"]} if best else {}),
            "epoch_losses": record.epoch_losses,
            "evaluations": record.evaluations,
            "seed": job.options.seed,
            "max_length": job.max_length,
            "config": job.config,
        }


def _exp(value: float) -> float:
    return math.exp(value) if value < 700 else math.inf
