"""What the engine prints and traces as steps go by."""

from pathlib import Path

import torch

from shardwise.config.schema import Config
from shardwise.errors import ConfigError
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.sharding.model import ShardedModel


def prepare_trace_folder(config: Config) -> None:
    if trace := config.shardwise.trace:
        try:
            Path(trace.path).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"shardwise.trace.path: cannot create {trace.path}: {error.strerror}") from None


class Reports:
    def __init__(self, config: Config, model: ShardedModel) -> None:
        self._config = config
        self._model = model
        self._profiler: torch.profiler.profile | None = None
        self._last_printed = 0
        self._move_trace(0)

    def after_step(
        self, steps: int, skipped: int, optimizer: ShardedOptimizer, samples: int = 0, loss: float | None = None
    ) -> None:
        self._move_trace(steps)
        interval = self._config.steps_per_print or (1 if self._config.wall_clock_breakdown else None)
        if self._model.agreement.rank != 0 or interval is None or steps - self._last_printed < interval:
            return
        rates = ", ".join(
            f"{float(group['lr']):.3g}" for group in optimizer.param_groups if group.get("lr") is not None
        )
        line = f"step {steps}: lr {rates}, loss scale {optimizer.cur_scale:g}, {skipped} skipped"
        if self._config.wall_clock_breakdown:
            line += f"; {self._model.timeline.report(steps - self._last_printed)}"
        print(line, flush=True)
        self._last_printed = steps

    def close(self) -> None:
        if self._profiler and (trace := self._config.shardwise.trace):
            profiler, self._profiler = self._profiler, None
            profiler.stop()
            profiler.export_chrome_trace(str(Path(trace.path) / f"rank{self._model.agreement.rank}.json"))

    def _move_trace(self, steps_done: int) -> None:
        trace = self._config.shardwise.trace
        if trace and steps_done + 1 == trace.first_step:
            self._profiler = torch.profiler.profile(acc_events=True)
            self._profiler.start()
        elif trace and steps_done + 1 == trace.first_step + trace.steps:
            self.close()
