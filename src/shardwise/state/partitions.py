"""DeepSpeed's `safe_get_local_*` and `safe_set_local_*`.

Scripts join these parts again with `all_gather`, so they are cut as DeepSpeed cuts them, and not as flat buffers are:
each rank has the same number of a parameter's elements, and zeros fill up the last. All ranks make each call.
"""

import math

import torch
import torch.distributed as dist

from shardwise.errors import UsageError
from shardwise.sharding.cut import Cut
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.sharding.tensors.sharded import as_plain
from shardwise.state import access


def safe_get_local_fp32_param(param: torch.Tensor) -> torch.Tensor:
    """A copy of this rank's partition of the master weights of `param`."""
    return partition_of(_handle(param), access.safe_get_full_fp32_param(param))


def safe_set_local_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Set this rank's partition of the weights of `param` to `value`."""
    access.safe_set_full_fp32_param(param, joined(_handle(param), value))


def safe_get_local_grad(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of this rank's partition of `param.grad`, or None if it has none."""
    whole = access.safe_get_full_grad(param)
    return None if whole is None else partition_of(_handle(param), whole)


def safe_set_local_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Set this rank's partition of `param.grad` to `value`."""
    access.safe_set_full_grad(param, joined(_handle(param), value))


def safe_get_local_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """A copy of this rank's partition of the state of `param` under `optim_state_key`. None before its first update."""
    whole = access.safe_get_full_optimizer_state(param, optim_state_key)
    is_array = whole is not None and whole.shape == param.shape and optim_state_key != "step"
    return partition_of(_handle(param), whole) if is_array and whole is not None else whole


def safe_set_local_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    """Set this rank's partition of the state of `param` under `optim_state_key` to `value`."""
    access.safe_set_full_optimizer_state(param, joined(_handle(param), value), optim_state_key)


def partition_size(parameter: ShardedParameter) -> int:
    return -(-math.prod(parameter.shape) // len(_groups(parameter)[0]))


def partition_of(parameter: ShardedParameter, whole: torch.Tensor) -> torch.Tensor:
    part = _cut(parameter).part_of(whole)
    padded = part.new_zeros(partition_size(parameter))
    padded[: len(part)] = part
    return padded


def joined(parameter: ShardedParameter, partition: torch.Tensor) -> torch.Tensor:
    """The whole tensor of which each rank gives its partition. All ranks call it."""
    partition = as_plain(partition)
    if partition.numel() != partition_size(parameter):
        raise UsageError(
            f"a partition of {parameter.name} has {partition_size(parameter)} elements, not {partition.numel()}"
        )
    parameter.model.barrier(f"a write of {partition.dtype} to the partitions of {parameter.name}")
    cut = _cut(parameter)
    return cut.gather(partition.reshape(-1)[: cut.own.stop - cut.own.start])


def _groups(parameter: ShardedParameter) -> list[tuple[int, ...]]:
    placement = parameter.spec.storage.placement
    return placement.box_groups(None) if parameter.spec.boxes else placement.state_groups()


def _cut(parameter: ShardedParameter) -> Cut:
    model, groups = parameter.model, _groups(parameter)
    holders = tuple(sorted(next(ranks for ranks in groups if dist.get_rank() in ranks)))
    transport = model.groups.transport("gather", groups)
    return Cut(parameter.shape, None, holders, partition_size(parameter), 0, model, transport)


def _handle(param: torch.Tensor) -> ShardedParameter:
    if (parameter := sharded_parameter(param)) is None:
        raise UsageError("only a parameter of a model that has been through initialize has partitions")
    return parameter
