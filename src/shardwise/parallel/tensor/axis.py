"""What tensor parallelism asks of one model."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.config.schema import Config
from shardwise.config.tensor_parallel import counting_groups_once
from shardwise.distributed.dims import Dim, ParallelDims
from shardwise.distributed.startup import compute_device
from shardwise.errors import ConfigError
from shardwise.parallel.peers import PeerGroup
from shardwise.parallel.script_groups import initialize_tensor_parallel, require_consecutive, tensor_size_of
from shardwise.parallel.tensor.blocks import Block, plan_blocks
from shardwise.parallel.tensor.entrances import Entrances
from shardwise.parallel.tensor.exchanges import Exchanges
from shardwise.parallel.tensor.layers import SplitBlock
from shardwise.parallel.tensor.rules import rules_for
from shardwise.parallel.tensor.self_split import (
    SameWholeGradients,
    is_marked,
    marked_divisions,
    require_same_whole_parameters,
)
from shardwise.sharding.boxes import Boxes, Division
from shardwise.sharding.model import ShardedModel

_RECORDED_SIZE = "_shardwise_tp_size"


def tp_model_init(
    model: nn.Module, tp_size: int, dtype: Any = None, config: Any = None, tp_group: Any = None, **_hints: Any
) -> nn.Module:
    """Note on `model` that `initialize` is to split it among `tp_size` ranks, and return it.

    Args:
        model: It is not changed until `initialize`.
        tp_size: The same as `tensor_parallel.autotp_size`, which must agree if it is given.
        dtype: Accepted for DeepSpeed's sake. The config's fp16 and bf16 sections choose the dtype.
        config: Likewise. The one that is given to `initialize` counts.
        tp_group: If given, this rank's group of `tp_size` consecutive ranks.
        **_hints: DeepSpeed's other arguments.
    """
    if tp_group is not None:
        require_consecutive("tp_group", tp_group, tp_size)
    vars(model)[_RECORDED_SIZE] = tp_size
    return model


class TensorAxis:
    """Building it changes nothing, and refuses what the model cannot do."""

    def __init__(self, model: nn.Module, config: Config, dims: ParallelDims, mpu: Any) -> None:
        self.divisions: dict[torch.Tensor, Division] = {}
        self._model, self._blocks = model, list[Block]()
        self._splits_itself = _splits_itself(model, mpu)
        if dims.tensor == 1:
            return
        rank = dist.get_rank()
        holders, own = dims.holders(Dim.TENSOR, dims.stage(rank)), dims.coordinate(Dim.TENSOR, rank)
        if self._splits_itself:
            if dims.expert > 1:
                raise ConfigError("expert_parallel cannot be combined with a model that splits itself by mpu")
            self.divisions = marked_divisions(model, holders, own)
            return
        self._blocks = plan_blocks(model, rules_for(model, config), dims.tensor, own, may_be_none=dims.pipeline > 1)
        for tensor, cut in (cut for block in self._blocks for layer in block.layers for cut in layer.cuts()):
            self.divisions[tensor] = Division(Boxes(tuple(tensor.shape), *cut, holders, own), 1 / dims.tensor)

    def install(self, group: PeerGroup, sharded: ShardedModel) -> None:
        """Before the units are built. Their wrappers then lie outside these."""
        if group.size == 1:
            return
        initialize_tensor_parallel(group.size)
        if self._splits_itself:
            require_same_whole_parameters(self._model, group)
            sharded.gradients.observer = SameWholeGradients(self._model, group)
            return
        exchanges, tried, platform = Exchanges(group), set[type](), sharded.platform
        for block in self._blocks:
            SplitBlock(block, exchanges, on_trial=block.is_doubtful and type(block.module) not in tried).install(
                platform
            )
            # Containers share a class, but not their code.
            if block.is_doubtful and not isinstance(block.module, nn.Sequential):
                tried.add(type(block.module))
        layers = [rule.name for block in self._blocks for rule in block.rules]
        Entrances(exchanges, compute_device(self._model.parameters())).install(self._model, layers, platform)

    @staticmethod
    def complete(config: Any, model: nn.Module, mpu: Any) -> Any:
        """The config as written, with the sizes that the model or `mpu` imply."""
        section = config.get("tensor_parallel") or {}
        if not isinstance(section, Mapping):
            return config
        size = _whole_number(section.get("autotp_size"))
        recorded = next((vars(m)[_RECORDED_SIZE] for m in model.modules() if _RECORDED_SIZE in vars(m)), None)
        of_mpu = tensor_size_of(mpu)
        if of_mpu and of_mpu > 1 and not (size or recorded or _splits_itself(model, mpu)):
            raise ConfigError(
                f"mpu has model-parallel groups of {of_mpu}, but no parameter is marked tensor_model_parallel; mark "
                "those that the model splits itself, or set tensor_parallel.autotp_size to have it split"
            )
        for source, implied in (("tp_model_init", recorded), ("mpu", of_mpu)):
            if implied and size and size != implied:
                raise ConfigError(f"tensor_parallel.autotp_size is {size}, but {source} makes it {implied}")
            if implied and not size and implied > 1:
                size, config = implied, {**config, "tensor_parallel": {**section, "autotp_size": implied}}
        if size <= 1:
            return config
        if config.get("data_parallel_size") and _whole_number(config.get("sequence_parallel_size")) > 1:
            raise ConfigError(
                "tensor_parallel cannot be combined with sequences that the script cuts (mpu, mesh_param or "
                "data_parallel_size); set only sequence_parallel_size, and the engine cuts them"
            )
        return counting_groups_once(config, size, dist.get_world_size())


def _splits_itself(model: nn.Module, mpu: Any) -> bool:
    return bool(tensor_size_of(mpu)) and any(map(is_marked, model.parameters()))


def _whole_number(value: object) -> int:
    """0 for any other value, which the config's own checks will judge."""
    return int(str(value)) if str(value).isdecimal() else 0
