"""What expert parallelism asks of one model."""

from typing import Any

import torch
from torch import nn

from shardwise.config.schema import Config
from shardwise.distributed.dims import ParallelDims
from shardwise.errors import ConfigError
from shardwise.parallel.peers import PeerGroup
from shardwise.sharding.boxes import Division
from shardwise.sharding.platform import Platform


class ExpertAxis:
    """Building it changes nothing, and refuses what the model cannot do."""

    def __init__(self, model: nn.Module, config: Config, dims: ParallelDims, mpu: Any) -> None:
        self.divisions: dict[torch.Tensor, Division] = {}
        if dims.expert > 1:
            raise ConfigError("expert parallelism is not supported")

    def install(self, group: PeerGroup, platform: Platform) -> None:
        """Before the units are built. Their wrappers then lie outside these."""

    @staticmethod
    def complete(config: Any, model: nn.Module, mpu: Any) -> Any:
        """The config as written, with the sizes that the model or `mpu` imply."""
        return config
