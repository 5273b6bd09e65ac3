"""Move a model's parameters into units, as its config asks."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch

from shardwise.config.schema import Config
from shardwise.construction.initial_values import InitialValues
from shardwise.distributed.coordinator import Coordinator
from shardwise.distributed.groups import Groups
from shardwise.offload.plan import OffloadPlan
from shardwise.offload.stores import Store
from shardwise.platforms.interface import Parameter
from shardwise.platforms.pytorch.parameter import TorchParameter
from shardwise.platforms.pytorch.platform import TorchPlatform
from shardwise.precision.policy import KeptInFp32, Precision, dtype_named
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.partition import UnitPlan
from shardwise.sharding.scheduler import Budgets
from shardwise.sharding.storage import Storage
from shardwise.sharding.unit import Unit
from shardwise.timeline import Timeline


def storage_for(parameter: TorchParameter, precision: Precision, kept: KeptInFp32, device: torch.device) -> Storage:
    in_fp32 = id(parameter.tensor) in kept.parameters
    compute, store = parameter.dtype, Store(device)
    if precision.half and compute.is_floating_point and compute.itemsize > 1:  # fp8 is a storage format
        compute = torch.float32 if in_fp32 else precision.half
    if not parameter.trainable:
        return Storage(False, compute, compute, compute, compute, store, store)
    master = compute if precision.half_masters else torch.promote_types(compute, torch.float32)
    gradient = compute if in_fp32 else precision.gradient or compute
    return Storage(True, compute, master, gradient, gradient if in_fp32 else precision.wire or gradient, store, store)


def with_offload(
    plans: Sequence[UnitPlan], storage: Mapping[TorchParameter, Storage], offload: OffloadPlan
) -> dict[Parameter, Storage]:
    """`ratio` is met by whole parameters, from the model's start, which backward reaches last."""
    reshards = {parameter for plan in plans if plan.placement.reshards for parameter in plan.parameters}
    remaining = offload.ratio * sum(math.prod(p.shape) for p, kept in storage.items() if kept.trainable)
    placed: dict[Parameter, Storage] = {}
    for parameter, kept in storage.items():
        weights = offload.weights if parameter in reshards else offload.on_device
        if not kept.trainable:
            kept = dataclasses.replace(kept, weight_store=weights, state_store=weights)
        elif remaining > 0:
            kept = dataclasses.replace(kept, weight_store=weights, state_store=offload.state)
            remaining -= math.prod(parameter.shape)
        placed[parameter] = kept
    return placed


def shard_model(
    platform: TorchPlatform,
    plans: Sequence[UnitPlan],
    storage: Mapping[Parameter, Storage],
    offload: OffloadPlan,
    config: Config,
    groups: Groups,
    coordinator: Coordinator,
    values: InitialValues,
) -> ShardedModel:
    zero, device = config.zero_optimization, groups.device
    units = []
    for plan in plans:
        units.append(Unit(plan, storage, lambda link: values.of(link.tensor), device))
        offload.check(coordinator.share_json)
    values.place_buffers(dtype_named(config.data_types.buffer_dtype))
    budgets = Budgets(
        int(zero.stage3_prefetch_bucket_size), int(zero.stage3_max_live_parameters), int(zero.stage3_max_reuse_distance)
    )
    settle = torch.get_device_module(device).synchronize if config.wall_clock_breakdown else None
    sharded = ShardedModel(platform, groups, coordinator, budgets, Timeline(platform.profiler_range, settle))
    for unit in units:
        sharded.add(unit)
    offload.check(coordinator.share_json)
    if zero.stage == 3:
        platform.watch_generation()
    return sharded
