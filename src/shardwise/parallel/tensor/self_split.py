"""A model that splits itself as Megatron's do, and marks the parameters of which each rank has a box."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from shardwise.errors import ConfigError
from shardwise.parallel.peers import PeerGroup
from shardwise.sharding.boxes import Boxes, Division
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.sharding.tensors.checksums import checksum

_SUMS = 15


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


class SameWholeGradients:
    """Finds those that start alike, as zeros and ones do, by the first gradient of each that is not negligible."""

    def __init__(self, model: nn.Module, group: PeerGroup) -> None:
        self._group = group
        self._in_doubt = {name: p for name, p in model.named_parameters() if p.requires_grad and not is_marked(p)}
        self._sketches: dict[int, torch.Tensor | None] = dict.fromkeys(map(id, self._in_doubt.values()))

    def see(self, parameter: ShardedParameter, gradient: torch.Tensor) -> None:
        if (key := id(parameter.tensor)) in self._sketches:
            earlier = self._sketches[key]
            self._sketches[key] = _sketch(gradient) if earlier is None else earlier + _sketch(gradient)

    def backward_ended(self, *, failed: bool) -> None:
        if not self._in_doubt:
            return
        own = [[0.0] * (_SUMS + 1) if each is None or failed else each.tolist() for each in self._sketches.values()]
        shared = self._group.share("the unmarked gradients", [number for sketch in own for number in sketch])
        table = torch.tensor(shared, dtype=torch.float64, device="cpu").view(self._group.size, len(own), -1)
        norms, gaps = table[..., 0].amin(0).tolist(), (table.amax(0) - table.amin(0)).amax(1).tolist()
        # Kernels need not repeat to the bit, and a gradient that should be zero is then all noise.
        negligible = 1e-3 * max(norms) if all(map(math.isfinite, gaps)) else math.inf
        judged = {
            name: gap / norm for name, norm, gap in zip(self._in_doubt, norms, gaps, strict=True) if norm > negligible
        }
        self._in_doubt = {name: p for name, p in self._in_doubt.items() if judged.get(name, 1) > 0.05}
        self._sketches = dict.fromkeys(map(id, self._in_doubt.values()))
        if differing := [name for name in judged if name in self._in_doubt]:
            raise ConfigError(
                f"mpu: the gradient of {differing[0]} differs within a model-parallel group, but it is not marked as "
                "split; set its tensor_model_parallel and partition_dim, or give these ranks the same data and dropout"
            )


def _sketch(gradient: torch.Tensor) -> torch.Tensor:
    """Its norm, and sums that lie about as far from another's as the two gradients do."""
    flat = gradient.to_dense().reshape(-1).real.float()
    return torch.stack([flat.norm(), *(flat[start::_SUMS].sum() for start in range(_SUMS))])
