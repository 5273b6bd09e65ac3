"""Log each step to TensorBoard, CSV files or Weights & Biases, under DeepSpeed's names."""

import csv
import importlib.util
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from shardwise.config.schema import Config, FileMonitor, Wandb
from shardwise.errors import ConfigError

logger = logging.getLogger(__name__)

_SAMPLES = "Train/samples"


class Monitor(Protocol):
    def write(self, values: Mapping[str, float], samples: int) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, settings: FileMonitor) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder_of(settings)))

    def write(self, values: Mapping[str, float], samples: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, samples)
        self._writer.flush()  # few scripts call `destroy`

    def close(self) -> None:
        self._writer.close()


class _Csv:
    """Holds only our own names and numbers, so a spreadsheet finds no formula in it."""

    def __init__(self, settings: FileMonitor) -> None:
        self._folder = folder_of(settings)

    def write(self, values: Mapping[str, float], samples: int) -> None:
        for name, value in values.items():
            with (self._folder / f"{name.replace('/', '_')}.csv").open("a", newline="") as file:
                header = [["step", name.rpartition("/")[2]]] if file.tell() == 0 else []
                csv.writer(file).writerows([*header, [samples, value]])

    def close(self) -> None:
        pass


class _Wandb:
    def __init__(self, settings: Wandb) -> None:
        import wandb

        self._ours = wandb.run is None
        self._run = wandb.run or wandb.init(project=settings.project, group=settings.group, entity=settings.team)
        # wandb drops whatever is logged below its latest step, so samples get an axis of their own.
        self._run.define_metric("Train/Samples/*", step_metric=_SAMPLES)

    def write(self, values: Mapping[str, float], samples: int) -> None:
        self._run.log({**values, _SAMPLES: samples})

    def close(self) -> None:
        if self._ours:
            self._run.finish()


def folder_of(settings: FileMonitor) -> Path:
    return Path(settings.output_path).expanduser() / settings.job_name


def require_libraries(config: Config) -> None:
    for name in ("tensorboard", "wandb"):
        # A folder of logs can have the package's name, but has no origin.
        if getattr(config, name).enabled and not getattr(importlib.util.find_spec(name), "origin", None):
            raise ConfigError(f"{name}.enabled needs the {name} package: pip install 'shardwise[{name}]'")


class Monitors:
    def __init__(self, config: Config) -> None:
        self._open: dict[str, Monitor] = {}
        for name, kind in (("tensorboard", _TensorBoard), ("csv_monitor", _Csv), ("wandb", _Wandb)):
            if (settings := getattr(config, name)).enabled:
                self._open[name] = kind(settings)

    def __bool__(self) -> bool:
        return bool(self._open)

    def write(self, values: Mapping[str, float | None], samples: int) -> None:
        named = {f"Train/Samples/{name}": value for name, value in values.items() if value is not None}
        for name, monitor in list(self._open.items()):
            try:
                monitor.write(named, samples)
            except Exception as error:  # a full disk here must not end the job, on one rank, in the middle of a step
                logger.warning("%s logs nothing from now on: %s", name, error)
                del self._open[name]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
