"""Move a model's parameters into units, as its config asks."""

from collections.abc import Mapping

import torch
from torch import nn

from shardwise.comm.agreement import Agreement
from shardwise.comm.groups import Groups
from shardwise.config.schema import Config
from shardwise.construction.values import InitialValues
from shardwise.platforms.pytorch.parameter import TorchParameter
from shardwise.platforms.pytorch.platform import TorchPlatform
from shardwise.platforms.seam import ModuleNode
from shardwise.precision.policy import KeptInFp32, Precision, dtype_named
from shardwise.sharding.layout import Placement
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.partition import plan_units
from shardwise.sharding.scheduler import Budgets
from shardwise.sharding.unit import Storage, Unit
from shardwise.timeline import Timeline


def storage_for(parameter: TorchParameter, precision: Precision, kept: KeptInFp32, device: torch.device) -> Storage:
    in_fp32 = id(parameter.tensor) in kept.parameters
    compute = parameter.dtype
    if precision.half and compute.is_floating_point and compute.itemsize > 1:  # fp8 is a storage format
        compute = torch.float32 if in_fp32 else precision.half
    if not parameter.trainable:
        return Storage(False, compute, compute, compute, compute, device)
    master = compute if precision.half_masters else torch.promote_types(compute, torch.float32)
    gradient = compute if in_fp32 else precision.gradient or compute
    return Storage(True, compute, master, gradient, gradient if in_fp32 else precision.wire or gradient, device)


def shard_model(
    model: nn.Module,
    root: ModuleNode,
    storage: Mapping[TorchParameter, Storage],
    placement: Placement,
    config: Config,
    groups: Groups,
    agreement: Agreement,
    values: InitialValues,
) -> ShardedModel:
    zero, device = config.zero_optimization, groups.device
    units = [
        Unit(plan, storage, lambda link: values.of(link.tensor), device) for plan in plan_units(root, placement, zero)
    ]
    values.place_buffers(dtype_named(config.data_types.buffer_dtype))
    platform = TorchPlatform(model)
    budgets = Budgets(
        int(zero.stage3_prefetch_bucket_size), int(zero.stage3_max_live_parameters), int(zero.stage3_max_reuse_distance)
    )
    settle = torch.get_device_module(device).synchronize if config.wall_clock_breakdown else None
    sharded = ShardedModel(platform, groups, agreement, budgets, Timeline(platform.profiler_range, settle))
    for unit in units:
        sharded.add(unit)
    if placement.transient:
        platform.watch_generation()
    return sharded
