"""What expert parallelism asks of one model."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.config.schema import Config
from shardwise.distributed.dims import Dim, ParallelDims
from shardwise.errors import ConfigError
from shardwise.parallel.experts import layer
from shardwise.parallel.experts.dispatch import Dispatcher, experts_of
from shardwise.parallel.experts.pretrained import StackedExperts, stacked_experts
from shardwise.parallel.peers import PeerGroup
from shardwise.sharding.boxes import Boxes, Division
from shardwise.sharding.platform import Platform


class ExpertAxis:
    """Building it changes nothing, and refuses what the model cannot do."""

    def __init__(self, model: nn.Module, config: Config, dims: ParallelDims, mpu: Any) -> None:
        self.divisions: dict[torch.Tensor, Division] = {}
        self._model, self._layers, size = model, layer.split_layers(model), dims.expert
        found = stacked_experts(model) if size > 1 else {}
        self._stacks = [StackedExperts(name, module, config.expert_parallel) for name, module in found.items()]
        # A stage of a pipeline may have only dense layers.
        if size > 1 and not self._stacks and not self._layers and dims.pipeline == 1:
            raise ConfigError(
                f"expert_parallel finds no experts in {type(model).__name__}; it needs those of a transformers model "
                "that has `use_experts_implementation`, such as Mixtral, or deepspeed.moe.layer.MoE with an ep_size"
            )
        rank = dist.get_rank()
        holders, place = dims.holders(Dim.EXPERT, dims.stage(rank)), dims.coordinate(Dim.EXPERT, rank)

        def boxes(shape: tuple[int, ...]) -> Boxes:
            return Boxes(shape, 0, tuple((own,) for own in experts_of(shape[0], size)), holders, place)

        for stack in self._stacks:
            self.divisions |= {tensor: Division(boxes(tuple(tensor.shape)), 1 / size) for tensor in stack.parameters}
        for name, module in self._layers.items():
            if module.ep_size != size:
                raise ConfigError(
                    f"{name} has ep_size {module.ep_size}, but experts are dealt out to groups of {size}; all MoE "
                    "layers must have one ep_size or 1, which expert_parallel.autoep_size must equal if it is given"
                )
            for stored_as, tensor in layer.own_parameters(name, module, place):
                rows, *rest = tensor.shape or (1,)
                self.divisions[tensor] = Division(boxes((size * rows, *rest)), 1 / size, True, stored_as)

    def install(self, group: PeerGroup, platform: Platform) -> None:
        """Before the units are built. Their wrappers then lie outside these."""
        if not self._stacks and not self._layers:
            return
        dispatcher = Dispatcher(group)
        for stack in self._stacks:
            stack.install(dispatcher, platform)
        for name, module in self._layers.items():
            layer.install(name, module, dispatcher, platform)
        for part in self._model.modules():
            if callable(getattr(type(part), "generate", None)):
                platform.wrap(part, "generate", dispatcher.around_generate)

    @staticmethod
    def complete(config: Any, model: nn.Module, mpu: Any) -> Any:
        """The config as written, with the size that the model's `MoE` layers imply."""
        sizes, section = [m.ep_size for m in layer.split_layers(model).values()], config.get("expert_parallel") or {}
        if not sizes or not isinstance(section, Mapping):
            return config
        return {**config, "expert_parallel": {"autoep_size": max(sizes), **section}}
