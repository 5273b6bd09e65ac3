"""`shardwise.initialize`: check everything, then shard the model and wire the engine."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from shardwise.config.batch import solve_batch_sizes
from shardwise.config.reading import ConfigSource, read_config
from shardwise.config.schema import Config
from shardwise.construction.initial_values import InitialValues
from shardwise.distributed.groups import Groups
from shardwise.distributed.sameness import require_same
from shardwise.distributed.startup import compute_device, init_distributed
from shardwise.engine.activations import Recomputation
from shardwise.engine.compute import Compute
from shardwise.engine.config_resolution import settle_config
from shardwise.engine.data import EpochLoader
from shardwise.engine.engine import Engine
from shardwise.engine.optimizers import choose_optimizer, choose_rule, choose_scheduler, trained_parameters
from shardwise.engine.reports import prepare_reports
from shardwise.engine.shard import shard_model, storage_for, with_offload
from shardwise.errors import ConfigError
from shardwise.offload.plan import OffloadPlan
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.platforms.choice import platform_for
from shardwise.platforms.pytorch.platform import model_facts
from shardwise.precision.loss_scaler import LossScaler
from shardwise.precision.policy import Precision
from shardwise.sharding.layout import placement_for
from shardwise.sharding.partition import plan_units

_MONITORS = {"tensorboard", "csv_monitor", "wandb"}  # some scripts switch them on for rank 0 only


def initialize(
    args: Any = None,
    model: Any = None,
    optimizer: Optimizer | Callable[..., Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
    *,
    auto: Mapping[str, Any] | None = None,
    inputs_to_half: Sequence[int | str] | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[Engine, ShardedOptimizer | None, DataLoader[Any] | None, Any]:
    """Takes DeepSpeed's arguments and returns (engine, optimizer, data loader, scheduler). All ranks call it.

    `auto` has values for keys that the config leaves "auto", such as `{"lr": 1e-4, "total_num_steps": 1000}`.
    `inputs_to_half` names the positions and keywords of `forward` to cast to the model's dtype.
    `weights` is a safetensors file, or a folder of them, from which each rank reads only its shards.
    """
    platform = None if isinstance(model, Engine) else platform_for(model)
    if platform is None:
        raise ConfigError(f"initialize needs model=<a torch.nn.Module> or a MindSpore Cell, not {type(model).__name__}")
    given, model = model, platform.module
    optimizer, model_parameters, lr_scheduler = map(platform.to_torch, (optimizer, model_parameters, lr_scheduler))
    if mpu is not None or mesh_param is not None:
        raise ConfigError("mpu and mesh_param ask for tensor or sequence parallelism, which Shardwise lacks")
    raw_config = read_config(_the_one_config(args, config, config_params), allow_repeats=True)
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    if optimizer is not None:  # a factory runs first, since "auto" may depend on what it makes
        optimizer = choose_optimizer(optimizer, model_parameters, model, Config())
    raw_config, settings = settle_config(raw_config, model, optimizer, lr_scheduler, auto or {})
    batch = solve_batch_sizes(settings, dist.get_world_size())
    placement = placement_for(settings.zero_optimization, dist.get_world_size())
    device = compute_device(model.parameters())
    settings = platform.admit(settings, device)
    precision = Precision.from_config(settings, device)
    compute = Compute(platform, settings, precision, device, inputs_to_half or settings.shardwise.inputs_to_half)
    recomputation = Recomputation(model, settings)
    prepare_reports(settings)
    loader = None
    if training_data is not None:
        collate = collate_fn or platform.collate
        loader = EpochLoader(training_data, batch.micro, collate, drop_last=settings.dataloader_drop_last)

    inner = choose_optimizer(optimizer, model_parameters, model, settings)
    trained = trained_parameters(inner, model) if inner else set()
    scheduler = choose_scheduler(lr_scheduler, inner, settings)
    root, parameters = platform.describe(lambda tensor: id(tensor) in trained)
    plans = plan_units(root, placement, settings.zero_optimization)
    offload = OffloadPlan(settings.zero_optimization, device)
    storage = with_offload(
        plans, {p: storage_for(p, precision, compute.kept_in_fp32, device) for p in parameters}, offload
    )
    rule = choose_rule(inner, storage, placement, offload, precision, settings) if inner else None

    groups = Groups(device, timedelta(seconds=settings.shardwise.timeout_seconds))
    coordinator = groups.coordinator(enabled=settings.shardwise.rank_agreement)
    require_same("config", dict(_config_facts(settings.model_dump(exclude=_MONITORS), "")))
    require_same("model", {**model_facts(model, parameters), "optimizer": type(inner).__name__})
    offload.try_out(coordinator.share_json)

    # Nothing above has changed the model, so after an error there it is as the caller made it.
    values = InitialValues(model, device, weights)
    sharded = shard_model(platform, plans, storage, offload, settings, groups, coordinator, values)
    compute.install()
    recomputation.install(model, platform)
    outer = None
    if inner and rule:
        scaler = LossScaler.from_config(settings.fp16) if precision.needs_loss_scaling else LossScaler()
        outer = ShardedOptimizer(inner, sharded, rule, offload, scaler, settings)
        platform.wrap(model, "zero_grad", functools.partial(_zero_grad, outer))
    engine = Engine(given, sharded, outer, compute, raw_config, settings, batch)
    engine.lr_scheduler, engine.training_dataloader = scheduler, loader
    if (options := settings.compile.options) is not None:
        engine.compile(compile_kwargs=options)
    return engine, outer, loader, scheduler


def _zero_grad(optimizer: Optimizer, *_: object) -> None:
    optimizer.zero_grad()


def _the_one_config(args: Any, config: ConfigSource | None, config_params: ConfigSource | None) -> ConfigSource:
    sources = {
        "config": config,
        "config_params": config_params,
        "args.deepspeed_config": getattr(args, "deepspeed_config", None),
        "args.deepscale_config": getattr(args, "deepscale_config", None),
    }
    given = {name: source for name, source in sources.items() if source is not None}
    if len(given) != 1:
        found = f"it was given as {' and as '.join(given)}" if given else "pass config=<a dict or a path>"
        raise ConfigError(f"initialize needs one config: {found}")
    return next(iter(given.values()))


def _config_facts(block: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in sorted(block.items()):
        if isinstance(value, Mapping):
            yield from _config_facts(value, f"{prefix}{key}.")
        elif not key.endswith("path"):  # where files go may differ by rank
            yield prefix + key, repr(value)
