"""Shard each parameter the moment it is made."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardwise.config.reading import ConfigSource, read_config
from shardwise.distributed.groups import Groups
from shardwise.distributed.startup import compute_device, init_distributed
from shardwise.offload.stores import Store
from shardwise.platforms.pytorch.parameter import TorchParameter, link_of
from shardwise.platforms.pytorch.platform import TorchPlatform
from shardwise.sharding.layout import Placement
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.partition import UnitPlan
from shardwise.sharding.scheduler import Budgets
from shardwise.sharding.storage import Storage
from shardwise.sharding.unit import Unit
from shardwise.timeline import Timeline


class InitContext(ShardedModel):
    """Keeps parameters sharded, each as a unit of its own, until `initialize` takes them over.

    Code that initialises them needs no change: each is fetched when it is touched, and what is written is kept.
    """

    def __init__(self, device: torch.device) -> None:
        platform, groups = TorchPlatform(nn.Module()), Groups(device)
        super().__init__(platform, groups, groups.coordinator(), Budgets(), Timeline(platform.profiler_range))
        self._placement = Placement(tuple(range(dist.get_world_size())), dist.get_world_size(), reshards=True)
        self.is_open = False

    def parameter_was_copied(self, name: str, copy: Any) -> None:
        if self.is_open:  # as nn.TransformerEncoder makes its layers
            self.take(name, copy)

    def take(self, name: str, tensor: nn.Parameter) -> None:
        link = TorchParameter(name, tensor, trainable=tensor.requires_grad)
        dtype, store = tensor.dtype, Store(self.groups.device)
        storage = Storage(link.trainable, dtype, dtype, dtype, dtype, store, store)
        plan = UnitPlan(name, self._placement, [link])
        self.add(Unit(plan, {link: storage}, lambda _: tensor.detach(), self.groups.device))


class Init:
    """Models built inside never exist whole on any rank. All ranks build the same models.

    Given `module`, it shards that one at once. Given a config whose stage is below 3, it does nothing.
    Parameters keep the dtype that they are made in, unless `dtype` is given, so that masters lose no precision.
    DeepSpeed's other arguments tune its implementation, and are accepted.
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
            self._context.is_open = False
            self._context.scheduler.release_idle()
            self._context.groups.pool.clear()

    def _shard(self, module: nn.Module, name: str, tensor: nn.Parameter) -> None:
        if not self._enabled or link_of(tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor):
            return
        if self._context is None:
            init_distributed()
            self._context = InitContext(compute_device([tensor]))
        self._context.is_open = True
        if self._dtype and tensor.is_floating_point():
            tensor.data = tensor.data.to(self._dtype)
        self._context.take(f"{type(module).__name__}.{name}", tensor)
