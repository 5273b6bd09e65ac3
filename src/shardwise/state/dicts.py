"""State dicts with whole tensors."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.errors import UsageError
from shardwise.platforms.choice import as_module
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.sharding.tensors.sharded import as_plain
from shardwise.state.stages import join_stages, misfits_of_job, pipeline_in


def full_state_dict(
    model: Any, *, masters: bool = True, rank0_only: bool = False, exclude_frozen_parameters: bool = False
) -> dict[str, Any]:
    """Copy a model's state to the CPU, in a dict that the plain model can load. All ranks call it.

    Args:
        model: A sharded or plain torch module, or a Cell. Tied names share one tensor in the result.
        masters: Give trained weights in the precision that the optimizer keeps, not that of the forward pass.
        rank0_only: The other ranks hold one parameter at a time, and return an empty dict.
        exclude_frozen_parameters: Leave out those that do not require a gradient.
    """
    state = as_module(model).state_dict(keep_vars=True)
    parameters = _sharded(state)
    if rank0_only and (name := next((key for key, p in parameters.items() if p.spec.kin), None)):
        raise UsageError(
            f"the model has split {name} itself, so rank 0's state dict would lack the other ranks' parts; "
            "call save_checkpoint, and then `shardwise export`"
        )
    for sharded in dict.fromkeys(parameter.model for parameter in parameters.values()):
        if masters or any(parameter.is_spread for parameter in sharded.parameters):
            sharded.barrier("full_state_dict")
            sharded.adopt_edits(allow_displaced=True)
    pipeline = pipeline_in(as_module(model))
    keep = not rank0_only or dist.get_rank() == (pipeline.groups.ranks[0] if pipeline else 0)
    copies: dict[int, torch.Tensor | None] = {}
    whole = {}
    for key, value in state.items():
        if exclude_frozen_parameters and isinstance(value, nn.Parameter) and not value.requires_grad:
            continue
        if isinstance(value, torch.Tensor) and id(value) not in copies:
            tensor = _whole(parameters[key], masters) if key in parameters else value.detach().clone()
            copies[id(value)] = tensor.cpu() if keep else None
        whole[key] = copies.get(id(value), value)
    if pipeline:
        return join_stages(whole, pipeline, keep=not rank0_only or dist.get_rank() == 0)
    return whole if keep else {}


def load_full_state_dict(model: Any, state: Mapping[str, Any], *, strict: bool = True) -> None:
    """The reverse of `full_state_dict`. Masters get the values unrounded. All ranks call it.

    Args:
        model: A sharded or plain torch module, or a Cell.
        state: The same on every rank. One name of a tied weight is enough.
        strict: Raise, before anything is changed, if a name is missing or unknown.
    """
    model = as_module(model)
    current = model.state_dict(keep_vars=True)
    parameters = _sharded(current)
    given = {id(current[key]) for key in current.keys() & state.keys()}
    missing = [key for key, value in current.items() if id(value) not in given]
    unexpected = [key for key in state if key not in current]
    if pipeline := pipeline_in(model):
        missing, unexpected = misfits_of_job(missing, unexpected, pipeline)
    if strict and (missing or unexpected):
        raise UsageError(f"the state dict does not fit the model: missing {missing}, unexpected {unexpected}")
    for key in filter(state.__contains__, current):
        shape = getattr(current[key], "shape", None)
        if shape is not None and state[key].shape != shape:
            raise UsageError(f"{key} has shape {list(shape)}, but {list(state[key].shape)} in the state dict")
    for key in filter(state.__contains__, parameters):
        parameters[key].write(as_plain(state[key]))
    for sharded in dict.fromkeys(parameter.model for parameter in parameters.values()):
        sharded.refresh_escaped_views()
    model.load_state_dict({key: value for key, value in state.items() if key not in parameters}, strict=False)


def _sharded(state: Mapping[str, Any]) -> dict[str, ShardedParameter]:
    return {key: p for key, value in state.items() if torch.is_tensor(value) and (p := sharded_parameter(value))}


def _whole(parameter: ShardedParameter, masters: bool) -> torch.Tensor:
    if not masters and not parameter.is_spread:
        return torch.clone(parameter.tensor.detach())
    whole = parameter.full_master()
    return whole if masters else whole.to(parameter.spec.storage.dtypes.compute)
