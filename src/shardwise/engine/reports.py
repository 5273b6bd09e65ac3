"""What the engine prints, logs and traces as steps go by."""

from pathlib import Path

import torch

from shardwise.config.schema import Config
from shardwise.engine.monitors import Monitors, folder_of, require_libraries
from shardwise.errors import ConfigError
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.sharding.model import ShardedModel


def prepare_reports(config: Config) -> None:
    """All ranks call it, so that all fail, and before the model is touched."""
    require_libraries(config)
    folders = {"shardwise.trace.path": Path(config.shardwise.trace.path)} if config.shardwise.trace else {}
    for name in ("tensorboard", "csv_monitor"):
        if getattr(config, name).enabled:
            folders[f"{name}.output_path"] = folder_of(getattr(config, name))
    for key, folder in folders.items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"{key}: cannot create {folder}: {error.strerror}") from None


class Reports:
    def __init__(self, config: Config, model: ShardedModel) -> None:
        self._config = config
        self._model = model
        self._profiler: torch.profiler.profile | None = None
        self._last_printed = 0
        self._monitors = Monitors(config) if model.coordinator.rank == 0 else None
        self._move_trace(0)

    def after_step(
        self, steps: int, skipped: int, optimizer: ShardedOptimizer, samples: int = 0, loss: float | None = None
    ) -> None:
        self._move_trace(steps)
        if self._monitors:
            rate = optimizer.param_groups[0].get("lr")
            values = {
                "train_loss": loss,
                "lr": None if rate is None else float(rate),
                "loss_scale": optimizer.cur_scale if optimizer.scaler.dynamic or optimizer.cur_scale != 1 else None,
                "grad_norm": optimizer.gradient_norm,
            }
            self._monitors.write(values, samples)
        interval = self._config.steps_per_print or (1 if self._config.wall_clock_breakdown else None)
        if self._model.coordinator.rank != 0 or interval is None or steps - self._last_printed < interval:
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
        self._end_trace()
        if self._monitors:
            self._monitors.close()

    def _end_trace(self) -> None:
        if self._profiler and (trace := self._config.shardwise.trace):
            profiler, self._profiler = self._profiler, None
            profiler.stop()
            profiler.export_chrome_trace(str(Path(trace.path) / f"rank{self._model.coordinator.rank}.json"))

    def _move_trace(self, steps_done: int) -> None:
        trace = self._config.shardwise.trace
        if trace and steps_done + 1 == trace.first_step:
            self._profiler = torch.profiler.profile(acc_events=True)
            self._profiler.start()
        elif trace and steps_done + 1 == trace.first_step + trace.steps:
            self._end_trace()
