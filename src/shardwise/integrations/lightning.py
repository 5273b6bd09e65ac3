"""A strategy for Lightning's Trainer."""

from typing import Any

import lightning.pytorch
from lightning.pytorch.strategies import DDPStrategy

from shardwise.config.reading import ConfigSource, read_config
from shardwise.errors import ConfigError
from shardwise.integrations.strategies.lightning_strategy import EngineStrategy
from shardwise.integrations.strategies.settings import require

__all__ = ["ShardwiseStrategy"]

_FOR_DDP_STRATEGY = ("accelerator", "parallel_devices", "cluster_environment", "process_group_backend", "timeout")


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
        **options: Any,
    ) -> None:
        if unknown := [name for name in options if name not in _FOR_DDP_STRATEGY]:
            raise ConfigError(f"ShardwiseStrategy has no argument {unknown[0]}; set the engine's options in `config`")
        super().__init__(**options)
        self.config = {} if config is None else read_config(config)
        if stage is not None or config is None:
            require(self.config, "zero_optimization.stage", 2 if stage is None else stage, f"stage is {stage}")
        self.exclude_frozen_parameters = exclude_frozen_parameters
