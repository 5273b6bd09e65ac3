"""What runs a model once all its `fully_shard` calls have been made."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.composable.gradient import ShardGradient
from shardwise.distributed.groups import Groups
from shardwise.errors import UsageError
from shardwise.platforms.pytorch.parameter import TorchParameter, link_of
from shardwise.platforms.pytorch.platform import TorchPlatform
from shardwise.platforms.pytorch.resting import LINK, require_same_kind
from shardwise.sharding.executor import Sync
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.scheduler import Budgets
from shardwise.sharding.unit import FlatBuffer
from shardwise.timeline import Timeline


class TwinParameter(TorchParameter):
    """The user's parameter becomes this rank's `shard`, for the optimizer. A twin, `tensor`, computes in its place."""

    def __init__(self, name: str, shard: nn.Parameter, taken_from: nn.Module, runtime: Callable[[], "Runtime"]) -> None:
        twin = nn.Parameter(torch.empty((), dtype=shard.dtype).expand(shard.shape), shard.requires_grad)
        super().__init__(name, twin, trainable=shard.requires_grad)
        self.shard = shard
        self.taken_from = taken_from
        self._runtime = runtime

    def become_shard(self, part: torch.Tensor) -> None:
        # With its true number of dimensions, by which scripts choose what to decay.
        self.master = part if part.shape == self.shape else part.view(len(part), *[1] * (len(self.shape) - 1))
        self.shard.__class__ = getattr(type(self.shard), "awake_class", type(self.shard))
        self.shard.data = self.master
        setattr(self.shard, LINK, self)

    def reclaim(self) -> None:
        if self.shard.data_ptr() != self.master.data_ptr():  # an assignment to `data`
            require_same_kind(self.name, self.master, self.shard)
            self.shard.data = self.master.copy_(self.shard.data)
        super().reclaim()

    owner = property(lambda self: self._runtime(), lambda self, _: None)


class Runtime(ShardedModel):
    def __init__(self, root: nn.Module, device: torch.device) -> None:
        platform, groups = TorchPlatform(root), Groups(device)
        super().__init__(platform, groups, groups.coordinator(), Budgets(), Timeline(platform.profiler_range))
        self.driver = self
        self._places = [
            (module._parameters, name, link)
            for module in root.modules()
            for name, tensor in module._parameters.items()
            if tensor is not None and isinstance(link := link_of(tensor), TwinParameter)
        ]
        self._twin_users = 0

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        self.show_twins()
        try:
            yield
        finally:
            self.show_shards()

    def show_twins(self) -> None:
        if self._twin_users == 0:
            self._follow_shards()
            for table, name, link in self._places:
                if link.shard.requires_grad and not link.trainable:
                    raise UsageError(f"{link.name} was frozen when it was sharded; freeze it after fully_shard instead")
                link.tensor.requires_grad = link.shard.requires_grad
                table[name] = link.tensor
        self._twin_users += 1

    def show_shards(self) -> None:
        self._twin_users -= 1
        if self._twin_users == 0:
            for table, name, link in self._places:
                table[name] = link.shard

    def adopt_edits(self, buffers: Sequence[FlatBuffer] | None = None, *, allow_displaced: bool = False) -> None:
        """Here the user's optimizer writes to the masters, so it is never they that are out of date."""
        self.scheduler.release_idle()
        self._follow_shards()

    def gradient_factor(self) -> float:
        return 1.0

    def backward_started(self) -> None:
        self.show_twins()

    def backward_ended(self, *, failed: bool) -> None:
        self.show_shards()
        if failed:
            self.clear_gradients()
        elif not self.scheduler.in_forward:
            self._deliver_gradients()

    def _deliver_gradients(self) -> None:
        complete = [
            buffer
            for unit, sync in zip(self.units, self.executor.sync, strict=True)
            for buffer in unit.buffers
            if sync >= (Sync.REPLICAS if buffer.placement.replicas > 1 else Sync.SHARDS)
        ]
        if not complete:
            return
        places = [(buffer, index) for buffer in complete for index in range(len(buffer.parameters))]
        self.barrier(f"a backward that syncs {len(places)} parameters")
        used_here = torch.tensor([index in buffer.gradients.used for buffer, index in places], device="cpu")
        reduced = {
            b: b.gradients.reduced.to(b.weights.master, copy=b.gradients.is_parked)
            for b in complete
            if b.gradients.reduced is not None
        }
        for (buffer, index), used in zip(places, self.coordinator.share(used_here).any(dim=0).tolist(), strict=True):
            link: Any = buffer.parameters[index]
            if not used:
                continue
            gradient = buffer.owned(index, reduced[buffer]).view(link.shard.shape)
            if link.shard.grad is not None:
                link.shard.grad += gradient
            else:
                link.shard.grad = gradient.as_subclass(ShardGradient) if buffer.placement.state_shards > 1 else gradient
        for buffer in complete:
            buffer.gradients.clear()

    def _follow_shards(self) -> None:
        for _, _, link in self._places:
            link.reclaim()
        for buffer in self.buffers:
            if buffer.weights.low_precision is not None:
                buffer.weights.low_precision.copy_(buffer.weights.master)
