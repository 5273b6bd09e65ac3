"""Put an MMEngine job on its devices, which may be CPUs."""

from datetime import timedelta
from typing import Any

import torch
from mmengine.dist import init_dist
from mmengine.model import BaseDataPreprocessor

from shardwise.distributed.startup import init_distributed
from shardwise.engine.engine import Engine
from shardwise.errors import ConfigError


def start_ranks(launcher: str, backend: str = "nccl", **options: Any) -> None:
    """The arguments are those of `dist_cfg`. Without a GPU the backend is gloo, since MMEngine's default is NCCL."""
    if torch.cuda.is_available():
        init_dist(launcher, backend, **options)
    elif launcher in ("pytorch", "mpi"):
        init_distributed("gloo", timeout=timedelta(seconds=options.get("timeout") or 1800))
    else:
        raise ConfigError(f"the launcher {launcher!r} needs GPUs; on the CPU start the job with `shardwise run`")


def place_preprocessors(engine: Engine) -> None:
    """They send batches to the device that `model.to` last named, and the engine never calls it."""
    for module in engine.module.modules():
        if isinstance(module, BaseDataPreprocessor):
            module.to(engine.device)
