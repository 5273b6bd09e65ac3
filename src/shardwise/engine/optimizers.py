"""Choose the optimizer and the scheduler, check them, and decide how the update will run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.config.schema import Config
from shardwise.errors import ConfigError
from shardwise.offload.plan import OffloadPlan
from shardwise.optim.from_config import build_optimizer, build_scheduler
from shardwise.optim.own_step import FusedStep, OwnStep
from shardwise.optim.requirements import is_elementwise, require_usable
from shardwise.optim.rules import Fused, Rule, choose_algorithm
from shardwise.optim.whole import WholeStep
from shardwise.precision.policy import Precision
from shardwise.sharding.parameter import sharded_parameter
from shardwise.sharding.spec import ParameterSpec


def choose_optimizer(
    given: Optimizer | Callable[..., Optimizer] | None,
    parameters: Iterable[Any] | None,
    model: nn.Module,
    config: Config,
) -> Optimizer | None:
    if isinstance(given, Optimizer):
        return given
    parameters = list(model.parameters() if parameters is None else parameters)
    if given is None:
        return build_optimizer(config.optimizer, parameters, model) if config.optimizer else None
    made = given(parameters) if callable(given) else given
    if not isinstance(made, Optimizer):
        raise ConfigError(
            f"optimizer must be a torch Optimizer or a function that returns one, not {type(made).__name__}"
        )
    return made


def choose_scheduler(given: Any, optimizer: Optimizer | None, config: Config) -> Any:
    if given is not None and (hasattr(given, "step") and not isinstance(given, type)):
        return given
    if optimizer is None:
        return None
    if given is not None:
        return given(optimizer)
    return build_scheduler(config.scheduler, optimizer) if config.scheduler else None


def trained_parameters(optimizer: Optimizer, model: nn.Module) -> set[torch.Tensor]:
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    known = set(map(id, model.parameters()))
    if strangers := [list(tensor.shape) for tensor in tensors if id(tensor) not in known]:
        raise ConfigError(
            f"the optimizer holds {len(strangers)} tensor(s) that are not parameters of the model, the first of shape "
            f"{strangers[0]}; register them on the model"
        )
    if len(set(map(id, tensors))) < len(tensors):
        raise ConfigError("the optimizer holds a parameter twice; list a tied weight once")
    return {tensor for tensor in tensors if tensor.requires_grad}


def choose_rule(
    optimizer: Optimizer,
    specs: Mapping[torch.Tensor, ParameterSpec],
    offload: OffloadPlan,
    precision: Precision,
    config: Config,
) -> Rule:
    held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    trained = [specs[t].storage for t in held if t.requires_grad or ((p := sharded_parameter(t)) and p.trainable)]
    dtypes = {dtype for kept in trained for dtype in (kept.dtypes.compute, kept.dtypes.master, kept.dtypes.gradient)}
    devices = {kept.state_store.device for kept in trained}
    shards = max((spec.storage.placement.state_shards for spec in specs.values()), default=1)
    sharded = shards > 1 or any(spec.division.boxes for spec in specs.values())
    if algorithm := choose_algorithm(optimizer, devices, dtypes, wanted=config.shardwise.fused_step):
        fused = Fused(optimizer, algorithm, precision.moments or torch.float32, offload.pipeline)
        return FusedStep(optimizer, fused)
    if precision.half_masters:
        raise ConfigError(
            f"half-precision master weights need the fused step, which {type(optimizer).__name__} lacks here"
        )
    if isinstance(optimizer, torch.optim.Adam) and not optimizer.param_groups[0].get("bias_correction", True):
        raise ConfigError("bias_correction false needs the fused step")
    batch_size = offload.pipeline.chunk_size
    require_usable(optimizer, offload.state.device, in_parts=sharded or batch_size is not None)
    if not sharded or is_elementwise(optimizer):
        return OwnStep(optimizer, batch_size)
    if any(specs[tensor].kin and specs[tensor].division.stored_as is None for tensor in held):
        raise ConfigError(
            f"{type(optimizer).__name__} needs whole tensors, but this model has split them itself; "
            "use an elementwise optimizer such as AdamW, or tensor_parallel.autotp_size in place of mpu"
        )
    return WholeStep(optimizer, batch_size, shards, offload.on_device.device)
