"""Shard each parameter the moment it is made."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardwise.config.reading import ConfigSource, read_config
from shardwise.distributed.coordinator import Call, Level
from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.mesh import Placement
from shardwise.distributed.startup import compute_device, init_distributed
from shardwise.distributed.watchdog import Patience
from shardwise.errors import ConfigError
from shardwise.offload.disk import DiskStore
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

_UNTIL_BLOCKED = Patience(1.0, only_if_blocked=True)


class InitContext(ShardedModel):
    """Keeps parameters sharded, each as a unit of its own, until `initialize` or `fully_shard` takes them over.

    Code that initialises, casts or resizes them needs no change.
    """

    def __init__(self, groups: ProcessGroups, store: Store) -> None:
        """Parameters seem to be on the device of `groups`, and their shards are in `store`."""
        super().__init__(TorchPlatform(nn.Module()), groups, groups.coordinator())
        self._placement = Placement(groups.ranks, len(groups.ranks), reshards=True)
        self._store = store
        self.edits.values_may_differ = True
        self.is_open = False

    def take(self, name: str, tensor: nn.Parameter, value: torch.Tensor | None = None) -> None:
        """Shard a parameter, with its own values or with `value`, which may have any shape and dtype."""
        value = tensor.detach() if value is None else value
        storage = Storage(self._placement, Precision().dtypes_for(value.dtype).frozen(), self._store, self._store)
        parameter = ShardedParameter(name, tensor, ParameterSpec(tuple(value.shape), storage), trainable=False)
        self.add(Unit(UnitPlan(name, True, [parameter]), self, lambda _: value))

    def patience(self, numel: int) -> Patience | None:
        return None  # a slow rank may not have made the parameter yet

    def assign(self, parameter: ShardedParameter, value: torch.Tensor) -> None:
        if other := self.source_of(value):
            setattr(parameter.tensor, TIED_TO, Tie(other.tensor))
        value, kept = as_plain(value), parameter.placeholder(computing=False)
        parameter.fetch_copies()
        if (value.shape, value.dtype, value.device) == (kept.shape, kept.dtype, kept.device):
            parameter.release_weights()
            self.write_whole(parameter, value)
        else:
            self.barrier("a change of the shape, dtype or device of a sharded parameter")
            self.discard(parameter)
            self._context_for(value).take(parameter.name, parameter.tensor, value)

    def _context_for(self, value: torch.Tensor) -> "InitContext":
        return self

    def parameter_was_copied(self, name: str, copy: nn.Parameter) -> None:
        if self.is_open:  # as nn.TransformerEncoder makes its layers
            self.take(name, copy)

    def finish(self) -> None:
        self.is_open = False
        self.scheduler.release_idle()
        self.groups.pool.clear()


class _LedByFirstRank(InitContext):
    """Parameters have the values that rank 0 gives them, as a plain model has after `initialize`.

    Rank 0 writes every shard. The other ranks only keep pace, so a constructor may fill a weight on rank 0 alone.
    """

    edits_in_parts = False

    def __init__(self, device: torch.device, store: Store, siblings: dict[torch.device, "_LedByFirstRank"]) -> None:
        super().__init__(ProcessGroups(range(dist.get_world_size()), device), store)
        self._siblings = siblings
        siblings[device] = self

    def take(self, name: str, tensor: nn.Parameter, value: torch.Tensor | None = None) -> None:
        value = tensor.detach() if value is None else value
        super().take(name, tensor, value)
        self._spread(self.parameters[-1], value, is_new=True)

    def patience(self, numel: int) -> Patience | None:
        return _UNTIL_BLOCKED

    def write_whole(self, parameter: ShardedParameter, whole: torch.Tensor) -> None:
        self.scheduler.release_idle()
        self._spread(parameter, whole, is_new=False)
        parameter.refresh_gathered(whole)

    def _spread(self, parameter: ShardedParameter, whole: torch.Tensor, *, is_new: bool) -> None:
        self._keep_pace()
        if self.coordinator.rank == 0:
            if not is_new:
                parameter.buffer.weights.write(parameter.index, whole.detach())
            while not self.one_sided.write_parameter(parameter, whole, may_be_equal=is_new):
                self._keep_pace()
        self._keep_pace()

    def _keep_pace(self) -> None:
        self.coordinator.wait(Call(Level.FORWARD, "construction"), _UNTIL_BLOCKED)

    def _context_for(self, value: torch.Tensor) -> InitContext:
        return _context_on(value, self._store, self._siblings)


def _context_on(tensor: torch.Tensor, store: Store, contexts: dict[torch.device, _LedByFirstRank]) -> InitContext:
    """Parameters stay on the kind of device that they are made on, and so draw from its generator."""
    device = compute_device([tensor]) if tensor.is_cuda else tensor.device
    return contexts.get(device) or _LedByFirstRank(device, store, contexts)


class Init:
    """A block inside which each new parameter is sharded at once, so that no rank ever holds the whole model.

    All ranks build the same models, whose weights are those of plain construction on rank 0. The shards lie in host
    memory until `initialize` or `fully_shard` places them.

    Args:
        module: Shard this one's parameters now.
        config_dict_or_path: If its ZeRO stage is below 3, the block does nothing.
        config: Another name for the same.
        enabled: If False, the block does nothing.
        dtype: Cast floating parameters to it. By default they keep their own, so that masters lose no precision.
        remote_device: With "nvme", or that device in the config's `offload_param`, they lie in its `nvme_path`.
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
        remote_device: str | None = None,
        **_hints: Any,
    ) -> None:
        source = config_dict_or_path or config
        zero = {"stage": 3} if source is None else read_config(source).get("zero_optimization")
        self._enabled = enabled and isinstance(zero, dict) and str(zero.get("stage")) == "3"
        self._dtype = dtype
        self._store = _store_for(zero, remote_device) if self._enabled else Store(torch.device("cpu"))
        self._contexts: dict[torch.device, _LedByFirstRank] = {}
        if module is not None and self._enabled:
            for name, tensor in module.named_parameters():
                self._shard(module, name, tensor)
            self._close()

    def __enter__(self) -> None:
        self._hook = register_module_parameter_registration_hook(self._shard)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._hook.remove()
        self._close(failed=error_type is not None)

    def _close(self, *, failed: bool = False) -> None:
        for context in self._contexts.values():
            context.finish()
            if not failed:  # afterwards all ranks see what rank 0 has filled
                context.barrier("the end of zero.Init")

    def _shard(self, module: nn.Module, name: str, tensor: nn.Parameter) -> None:
        if not self._enabled or sharded_parameter(tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor):
            return
        init_distributed()
        context = _context_on(tensor, self._store, self._contexts)
        context.is_open = True
        if self._dtype and tensor.is_floating_point():
            tensor.data = tensor.data.to(self._dtype)
        context.take(f"{type(module).__name__}.{name}", tensor)


def _store_for(zero: Any, remote_device: str | None) -> Store:
    offload = zero.get("offload_param") or {}
    if "nvme" not in (remote_device, offload.get("device")):
        return Store(torch.device("cpu"))
    if not offload.get("nvme_path"):
        raise ConfigError('zero.Init needs zero_optimization.offload_param.nvme_path to keep shards on "nvme"')
    return DiskStore(torch.device("cpu"), folder=Path(offload["nvme_path"]))
