"""A parameter's `ds_tensor`: this rank's partition of its weights, cut as DeepSpeed cuts them.

No rank stores that. So each use reads the parameter, and a write, which all ranks must make, is carried back to it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise import torch_internals as internals
from shardwise.errors import UsageError
from shardwise.optim.state_offload import StateOffload
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.tensors.operands import flatten, replace
from shardwise.sharding.tensors.sharded import as_plain
from shardwise.state.partitions import joined, partition_of, partition_size

_COPY_OF = "_shardwise_copy_of"


class Partition(torch.Tensor):
    """The partition, or a view of it."""

    parameter: ShardedParameter
    place: torch.Tensor
    __torch_function__ = internals.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, parameter: ShardedParameter, place: torch.Tensor | None = None) -> "Partition":
        """`place` is a view of a meta tensor, which says what to show of the partition."""
        like = parameter.placeholder(computing=False)
        if place is None:
            place = torch.empty(partition_size(parameter), dtype=like.dtype, device="meta")
        geometry = {"strides": place.stride(), "storage_offset": place.storage_offset()}
        made: Partition = internals.make_wrapper_subclass(
            cls, place.shape, **geometry, dtype=place.dtype, device=like.device
        )
        made.parameter, made.place = parameter, place
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        held = flatten((args, kwargs), Partition)
        if func.namespace == "c10d":  # it could write at any later time
            raise UsageError(f"pass a clone of {held[0].parameter.name}.ds_tensor to torch.distributed")
        if func.is_view:
            places = func(*replace(args, Partition, lambda tensor: tensor.place), **kwargs)
            return replace(places, torch.Tensor, lambda place: cls.of(held[0].parameter, place))
        with torch.no_grad():
            values = {p: partition_of(p, as_plain(p.tensor)) for p in dict.fromkeys(t.parameter for t in held)}
        views = {id(tensor): tensor._within(values[tensor.parameter]) for tensor in held}
        plain_args, plain_kwargs = replace((args, kwargs), Partition, lambda tensor: views[id(tensor)])
        result = func(*plain_args, **plain_kwargs)
        arguments = internals.schema_of(func).arguments
        given = {**dict(zip((argument.name for argument in arguments), args, strict=False)), **kwargs}
        written = [given.get(a.name) for a in arguments if a.alias_info is not None and a.alias_info.is_write]
        for parameter in dict.fromkeys(tensor.parameter for tensor in flatten(written, Partition)):
            _write(parameter, values[parameter])
        originals = {id(views[id(tensor)]): tensor for tensor in held}
        return replace(result, torch.Tensor, lambda tensor: originals.get(id(tensor), tensor))

    @property
    def ds_numel(self) -> int:
        return partition_size(self.parameter)

    @property
    def data(self) -> torch.Tensor:
        return Partition.of(self.parameter, self.place)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Scripts offload a model by `p.ds_tensor.data = p.ds_tensor.data.to(device)`, which moves all its weights."""
        parameter, model = self.parameter, self.parameter.model
        if isinstance(value, Partition) and value.parameter is parameter and value.shape == self.shape:
            value = self.to(self.device)
        elif getattr(value, _COPY_OF, None) != self._stamp(value):
            self.copy_(value)
        states = StateOffload.of(model)
        if value.device == model.groups.device:
            states.reload()
        elif parameter.buffer.weights.shard.device != value.device:
            states.offload(["lp_params"], value.device.type)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        moved: torch.Tensor = super().to(*args, **kwargs)
        if moved is not self and moved.dtype == self.dtype:
            setattr(moved, _COPY_OF, self._stamp(moved))
        return moved

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.to("cpu", *args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"this rank's partition of {self.parameter.name}, of shape {tuple(self.shape)} and {self.dtype}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def _within(self, partition: torch.Tensor) -> torch.Tensor:
        return partition.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def _stamp(self, copy: torch.Tensor) -> tuple[int, ...]:
        """It stays the same until the parameter or this copy of its partition changes."""
        parameter = self.parameter
        own_writes = 0 if copy.is_inference() else internals.version_of(copy)
        return id(parameter), parameter.edit_count, internals.version_of(parameter.tensor), own_writes


def _write(parameter: ShardedParameter, partition: torch.Tensor) -> None:
    """Not through the script's tensor, whose writes are noticed by a version counter that stands still down here."""
    whole = joined(parameter, partition)
    if parameter.held_whole:
        parameter.write(whole)
    elif parameter.is_spread:
        parameter.weight_shard().write(whole)
        parameter.model.refresh_escaped_views()
    else:
        parameter.reclaim()
        parameter.view().copy_(whole)
