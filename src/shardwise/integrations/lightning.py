"""A strategy for Lightning's Trainer."""

from datetime import timedelta
from typing import Any

import lightning.pytorch
import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy

from shardwise.config.reading import ConfigSource, read_config
from shardwise.errors import ConfigError
from shardwise.integrations.strategies.framework_config import require
from shardwise.integrations.strategies.lightning_strategy import EngineStrategy

__all__ = ["ShardwiseStrategy"]


class ShardwiseStrategy(EngineStrategy, DDPStrategy):
    """`config` is a DeepSpeed config or its path. The Trainer adds precision, accumulation and clipping to it.

    `stage` is short for its `zero_optimization.stage`. With neither argument, the stage is 2.
    """

    strategy_name = "shardwise"
    _lightning = lightning.pytorch

    def __init__(
        self,
        config: ConfigSource | None = None,
        *,
        stage: int | None = None,
        exclude_frozen_parameters: bool = False,
        # Spelled out, since LightningCLI would pass every argument of a class that `**unknown` went on to.
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        **unknown: Any,
    ) -> None:
        for name in unknown:
            raise ConfigError(f"ShardwiseStrategy has no argument {name}; set the engine's options in `config`")
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        self.config = {} if config is None else read_config(config)
        if stage is not None or config is None:
            require(self.config, "zero_optimization.stage", 2 if stage is None else stage, f"stage is {stage}")
        self.exclude_frozen_parameters = exclude_frozen_parameters
