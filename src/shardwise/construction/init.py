"""Shard each parameter the moment it is made."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardwise.config.reading import ConfigSource, read_config
from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.mesh import Placement
from shardwise.distributed.startup import compute_device, init_distributed
from shardwise.offload.stores import Store
from shardwise.platforms.pytorch.platform import TorchPlatform
from shardwise.precision.policy import Precision
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.sharding.partition import UnitPlan
from shardwise.sharding.spec import ParameterSpec, Storage
from shardwise.sharding.tensors.gathered import TIED_TO, Tie
from shardwise.sharding.tensors.sharded import as_plain
from shardwise.sharding.unit import Unit


class InitContext(ShardedModel):
    """Keeps parameters sharded, each as a unit of its own, until `initialize` or `fully_shard` takes them over.

    Code that initialises, casts or resizes them needs no change.
    """

    def __init__(self, groups: ProcessGroups) -> None:
        super().__init__(TorchPlatform(nn.Module()), groups, groups.coordinator())
        self._placement = Placement(groups.ranks, len(groups.ranks), reshards=True)
        self.edits.values_may_differ = True
        self.is_open = False

    def take(self, name: str, tensor: nn.Parameter, value: torch.Tensor | None = None) -> None:
        """Shard a parameter, with its own values or with `value`, which may have any shape and dtype."""
        value = tensor.detach() if value is None else value
        store = Store(self.groups.device)
        storage = Storage(self._placement, Precision().dtypes_for(value.dtype).frozen(), store, store)
        parameter = ShardedParameter(name, tensor, ParameterSpec(tuple(value.shape), storage), trainable=False)
        self.add(Unit(UnitPlan(name, True, [parameter]), self, lambda _: value))

    def assign(self, parameter: ShardedParameter, value: torch.Tensor) -> None:
        if other := self.source_of(value):
            setattr(parameter.tensor, TIED_TO, Tie(other.tensor))
        value = as_plain(value)
        self.edits.begin()
        self.discard(parameter)
        self.take(parameter.name, parameter.tensor, value)

    def parameter_was_copied(self, name: str, copy: nn.Parameter) -> None:
        if self.is_open:  # as nn.TransformerEncoder makes its layers
            self.take(name, copy)

    def finish(self) -> None:
        self.is_open = False
        self.scheduler.release_idle()
        self.groups.pool.clear()


class Init:
    """A block inside which each new parameter is sharded at once, so that no rank ever holds the whole model.

    All ranks build the same models. With one seed, the weights are those of plain construction.

    Args:
        module: Shard this one's parameters now.
        config_dict_or_path: If its ZeRO stage is below 3, the block does nothing.
        config: Another name for the same.
        enabled: If False, the block does nothing.
        dtype: Cast floating parameters to it. By default they keep their own, so that masters lose no precision.
        **_hints: DeepSpeed's other arguments, which tune its implementation.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        *,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        **_hints: Any,
    ) -> None:
        source = config_dict_or_path or config
        zero = {"stage": 3} if source is None else read_config(source).get("zero_optimization")
        self._enabled = enabled and isinstance(zero, dict) and str(zero.get("stage")) == "3"
        self._dtype = dtype
        self._context: InitContext | None = None
        if module is not None and self._enabled:
            for name, tensor in module.named_parameters():
                self._shard(module, name, tensor)
            self._close()

    def __enter__(self) -> None:
        self._hook = register_module_parameter_registration_hook(self._shard)

    def __exit__(self, *_: object) -> None:
        self._hook.remove()
        self._close()

    def _close(self) -> None:
        if self._context:
            self._context.finish()

    def _shard(self, module: nn.Module, name: str, tensor: nn.Parameter) -> None:
        if not self._enabled or sharded_parameter(tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor):
            return
        if self._context is None:
            init_distributed()
            self._context = InitContext(ProcessGroups(range(dist.get_world_size()), compute_device([tensor])))
        self._context.is_open = True
        if self._dtype and tensor.is_floating_point():
            tensor.data = tensor.data.to(self._dtype)
        self._context.take(f"{type(module).__name__}.{name}", tensor)
