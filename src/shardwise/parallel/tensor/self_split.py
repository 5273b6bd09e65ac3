"""A model that splits itself as Megatron's do, and marks the parameters of which each rank has a box."""

from collections.abc import Sequence

import torch
from torch import nn

from shardwise.errors import ConfigError
from shardwise.parallel.peers import PeerGroup
from shardwise.sharding.boxes import Boxes, Division
from shardwise.sharding.parameter import sharded_parameter
from shardwise.sharding.tensors.checksums import checksum


def is_marked(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "tensor_model_parallel", False) or getattr(tensor, "model_parallel", False))


def marked_divisions(model: nn.Module, holders: Sequence[tuple[int, ...]], own: int) -> dict[torch.Tensor, Division]:
    divisions, size = dict[torch.Tensor, Division](), len(holders)
    for name, tensor in model.named_parameters():
        if getattr(tensor, "sequence_parallel", False) or getattr(tensor, "allreduce", True) is False:
            raise ConfigError(
                f"mpu: {name} is marked for Megatron's sequence or expert parallelism, which is not supported"
            )
        if not is_marked(tensor):
            continue
        dim, stride = (
            getattr(tensor, "partition_dim", 0 if tensor.ndim == 1 else None),
            getattr(tensor, "partition_stride", 1),
        )
        if dim is None or not 0 <= dim < tensor.ndim or stride < 1 or tensor.shape[dim] % stride:
            raise ConfigError(
                f"mpu: {name} of shape {list(tensor.shape)} is marked as split, but has partition_dim {dim} and "
                f"partition_stride {stride}; checkpoints need them to join its parts"
            )
        length, shape = tensor.shape[dim] // stride, list(tensor.shape)
        starts = [range(box * length, size * length * stride, size * length) for box in range(size)]
        ranges = tuple(tuple(range(start, start + length) for start in theirs) for theirs in starts)
        shape[dim] *= size
        divisions[tensor] = Division(Boxes(tuple(shape), dim, ranges, tuple(holders), own), script_holds_box=True)
    for name, module in model.named_modules():
        own_parameters = dict(module.named_parameters(recurse=False))
        weight, bias = own_parameters.get("weight"), own_parameters.get("bias")
        if weight is None or bias is None or weight not in divisions or bias in divisions:
            continue
        if getattr(weight, "partition_dim", 0) == 0 and bias.shape == weight.shape[:1]:
            raise ConfigError(f"mpu: {name}.weight is split by its outputs, so mark its bias tensor_model_parallel too")
    return divisions


def require_same_whole_parameters(model: nn.Module, group: PeerGroup) -> None:
    """One that is split but not marked would be averaged with the other members' parts."""
    whole = {name: p for name, p in model.named_parameters() if not (is_marked(p) or p.is_meta or sharded_parameter(p))}
    table = group.share("the unmarked parameters", [0, *(int(checksum(p)) % (1 << 48) for p in whole.values())])
    for name, column in zip(whole, list(zip(*table, strict=True))[1:], strict=True):
        if len(set(column)) > 1:
            raise ConfigError(
                f"mpu: {name} differs within a model-parallel group, but is not marked as split; "
                "set its tensor_model_parallel and partition_dim, or initialise it alike on these ranks"
            )
