"""The lines that rank 0 prints while it works."""

import contextlib
import time
from datetime import timedelta

import psutil
import torch

from shardwise.engine.engine import Engine

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, engine: Engine, steps: int) -> None:
        self._engine = engine
        self._steps = steps
        self._first_step = engine.global_steps
        self._seconds = 0.0
        self._examples = self._tokens = 0
        self._loss_sum = self._targets = 0.0
        self._printed_at = time.monotonic()

    def say(self, line: str) -> None:
        if self._engine.global_rank == 0:
            with contextlib.suppress(OSError):  # Ctrl-C also ends the `tee` that we print to, and we have yet to save
                print(line, flush=True)
        self._printed_at = time.monotonic()

    def after_step(
        self, loss_sum: float, targets: float, rate: float, examples: int, tokens: int, seconds: float
    ) -> None:
        """The loss shown is the mean since the last line."""
        self._loss_sum += loss_sum
        self._targets += targets
        self._examples += examples
        self._tokens += tokens
        self._seconds += seconds
        engine, step = self._engine, self._engine.global_steps
        if not (self._is_due() or step in (self._first_step + 1, self._steps)):
            return
        assert engine.optimizer
        left = timedelta(seconds=round(self._seconds / (step - self._first_step) * (self._steps - step)))
        skipped = f" ({engine.skipped_steps} skipped)" if engine.skipped_steps else ""
        self.say(
            f"step {step}/{self._steps}  loss {self._loss_sum / max(1, self._targets):.4f}  lr {rate:.2e}  "
            f"loss scale {engine.optimizer.cur_scale:g}{skipped}  {self._examples / self._seconds:.1f} samples/s  "
            f"{self._tokens / self._seconds:.0f} tokens/s  memory {self._memory() / 2**30:.2f} GiB  {left} left"
        )
        self._loss_sum = self._targets = 0.0

    def evaluating(self, done: int, total: int) -> None:
        if self._is_due():
            self.say(f"evaluating: {done}/{total}")

    def _is_due(self) -> bool:
        return time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES

    def _memory(self) -> int:
        device = self._engine.device
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
