"""What the engine prints, logs and traces as steps go by."""

import dataclasses
import logging
from pathlib import Path

import torch

from shardwise.config.schema import Config
from shardwise.engine.flops_profiler import FlopsProfiler
from shardwise.engine.monitors import Monitors, folder_of, require_libraries
from shardwise.engine.throughput import Meter, Rates, Reading, ThroughputTimer
from shardwise.errors import ConfigError
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.sharding.model import ShardedModel

logger = logging.getLogger(__name__)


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


class _Period:
    """The time since one kind of report was last made."""

    def __init__(self, meter: Meter) -> None:
        self.steps = self.samples = 0
        self._meter, self._start = meter, meter.start

    def end(self, reading: Reading) -> Rates:
        rates = self._meter.rates(self._start, reading, self.samples)
        self._start, self.steps, self.samples = reading, 0, 0
        return rates


class Reports:
    def __init__(self, config: Config, model: ShardedModel) -> None:
        """All ranks must be here."""
        self._config = config
        self._model = model
        self._profiler: torch.profiler.profile | None = None
        self._monitors = Monitors(config) if model.job.rank == 0 else None
        self._is_monitored = any(model.job.share_json(bool(self._monitors)))
        self._interval = config.steps_per_print or (1 if config.wall_clock_breakdown else float("inf"))
        self._flops: FlopsProfiler | None = None
        self.timer = ThroughputTimer()
        self.meter = Meter(config, model)
        self._reading = self.meter.start
        self._unlogged, self._unprinted = _Period(self.meter), _Period(self.meter)
        self._move_trace(0)
        self._move_flops_profile(0)

    def before_update(self, steps: int) -> None:
        """All ranks must be here, as they need not be after it. They exchange figures only if a report is due."""
        if self._is_monitored or self._is_printed(steps):
            self._reading = self.meter.read()

    def after_step(
        self, steps: int, skipped: int, optimizer: ShardedOptimizer, samples: int, loss: float | None, new_samples: int
    ) -> None:
        self._move_trace(steps)
        self._move_flops_profile(steps)
        self.timer.count_update(new_samples)
        for period in (self._unlogged, self._unprinted):
            period.steps += 1
            period.samples += new_samples
        if self._monitors:
            rate = optimizer.param_groups[0].get("lr")
            values = {
                "train_loss": loss,
                "lr": None if rate is None else float(rate),
                "loss_scale": optimizer.cur_scale if optimizer.scaler.dynamic or optimizer.cur_scale != 1 else None,
                "grad_norm": optimizer.gradient_norm,
            }
            self._monitors.write(values | dataclasses.asdict(self._unlogged.end(self._reading)), samples)
        if self._model.job.rank != 0 or not self._is_printed(steps):
            return
        rates = ", ".join(
            f"{float(group['lr']):.3g}" for group in optimizer.param_groups if group.get("lr") is not None
        )
        line = f"step {steps}: lr {rates}, loss scale {optimizer.cur_scale:g}, {skipped} skipped"
        passed = self._unprinted.steps
        line += f"; {self._unprinted.end(self._reading)}"
        if self._config.wall_clock_breakdown:
            line += f"; {self._model.timeline.report(passed)}"
        print(line, flush=True)

    def close(self) -> None:
        self._end_trace()
        if self._flops:
            self._flops.end_profile()
        if self._monitors:
            self._monitors.close()

    def _is_printed(self, steps: int) -> bool:
        return steps // self._interval > (steps - 1) // self._interval

    def _move_flops_profile(self, steps_done: int) -> None:
        wanted = self._config.flops_profiler
        if profiler := self._flops:
            self._flops = None
            profiler.stop_profile()
            try:
                profiler.print_model_profile(
                    steps_done - 1, wanted.module_depth, wanted.top_modules, wanted.detailed, wanted.output_file
                )
            except OSError as error:  # on one rank, in the middle of a step
                logger.warning("the FLOPs profile was not written: %s", error)
        elif wanted.enabled and steps_done == wanted.profile_step and self._model.job.rank == 0:
            self._flops = FlopsProfiler(self._model.platform.module, None, wanted.recompute_fwd_factor)
            self._flops.counts_evaluation = False
            self._flops.start_profile()

    def _end_trace(self) -> None:
        if self._profiler and (trace := self._config.shardwise.trace):
            profiler, self._profiler = self._profiler, None
            profiler.stop()
            profiler.export_chrome_trace(str(Path(trace.path) / f"rank{self._model.job.rank}.json"))

    def _move_trace(self, steps_done: int) -> None:
        trace = self._config.shardwise.trace
        if trace and steps_done + 1 == trace.first_step:
            self._profiler = torch.profiler.profile(acc_events=True)
            self._profiler.start()
        elif trace and steps_done + 1 == trace.first_step + trace.steps:
            self._end_trace()
