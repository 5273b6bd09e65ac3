"""The state of a model whose layers lie on several pipeline stages."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.distributed.groups import ProcessGroups
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import sharded_parameter


def pipeline_in(module: nn.Module) -> ShardedModel | None:
    """This rank's stage, if `module` is or holds a whole pipeline of several."""
    models = dict.fromkeys(parameter.model for parameter in map(sharded_parameter, module.parameters()) if parameter)
    stages = (model for model in models if model.job is not model.coordinator)
    return next((model for model in stages if model.platform.module in module.modules()), None)


def join_stages(own: Mapping[str, Any], model: ShardedModel, *, keep: bool) -> dict[str, Any]:
    """The entries of every stage's first rank, or without `keep` none. All ranks of the job call it."""
    model.job_barrier("full_state_dict")
    groups = model.job_groups.on(torch.device("cpu"))
    joined: dict[str, Any] = {}
    for source in range(0, model.job.size, model.coordinator.size):
        is_source = dist.get_rank() == source
        tensors = {id(value): value for value in own.values() if isinstance(value, torch.Tensor)} if is_source else {}
        others = {key: value for key, value in own.items() if id(value) not in tensors} if is_source else {}
        outline = {key: id(value) for key, value in own.items()}, {n: (t.shape, t.dtype) for n, t in tensors.items()}
        (numbers, kinds), others = _broadcast_object((outline, others), source, groups)
        for number, (shape, dtype) in kinds.items():
            tensor = tensors[number] if is_source else torch.empty(shape, dtype=dtype, device="cpu")
            tensor = groups.broadcast(tensor, source)
            if keep:
                tensors[number] = tensor
        if keep:
            joined.update({key: others[key] if key in others else tensors[n] for key, n in numbers.items()})
    return joined


def misfits_of_job(
    missing: Sequence[str], unexpected: Sequence[str], model: ShardedModel
) -> tuple[list[str], list[str]]:
    """The names that any stage misses, and those that none expects. All ranks of the job call it."""
    model.job_barrier("load_full_state_dict")
    all_missing, all_unexpected = zip(*model.job.share_json([missing, unexpected]), strict=True)
    nowhere = set(unexpected).intersection(*all_unexpected)
    return list(dict.fromkeys(key for keys in all_missing for key in keys)), sorted(nowhere)


def _broadcast_object(value: Any, source: int, groups: ProcessGroups) -> Any:
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    size = int(groups.broadcast(torch.tensor(len(data), device="cpu"), source))
    data = data if dist.get_rank() == source else data.new_empty(size)
    return pickle.loads(groups.broadcast(data, source).numpy().tobytes())
