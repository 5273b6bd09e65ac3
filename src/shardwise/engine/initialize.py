"""`shardwise.initialize`: check everything, then shard the model and wire the engine."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from shardwise.config.batch import solve_batch_sizes
from shardwise.config.reading import ConfigSource, read_config
from shardwise.config.schema import Config
from shardwise.construction.builder import build_units, check_model
from shardwise.construction.initial_values import InitialValues
from shardwise.construction.specs import specs_for
from shardwise.distributed.coordinator import Call, Level
from shardwise.distributed.dims import Dim, ParallelDims
from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.mesh import mesh_for_stage
from shardwise.distributed.startup import compute_device, init_distributed
from shardwise.engine.activations import Recomputation
from shardwise.engine.backward import BackwardDriver
from shardwise.engine.compute import Compute
from shardwise.engine.config_resolution import settle_config
from shardwise.engine.data import EpochLoader
from shardwise.engine.engine import Engine
from shardwise.engine.long_context import LongContext
from shardwise.engine.optimizers import choose_optimizer, choose_rule, choose_scheduler, trained_parameters
from shardwise.engine.pipeline_setup import PipelineAxis, with_stages_from
from shardwise.engine.reports import prepare_reports
from shardwise.errors import ConfigError
from shardwise.offload.plan import OffloadPlan
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.optim.shards import OptimizerShards
from shardwise.parallel.experts.axis import ExpertAxis
from shardwise.parallel.group import SequenceGroup
from shardwise.parallel.peers import PeerGroup
from shardwise.parallel.pipeline.module import PipelineModule
from shardwise.parallel.script_groups import with_sizes_from
from shardwise.parallel.tensor.axis import TensorAxis
from shardwise.platforms.choice import platform_for
from shardwise.precision.loss_scaler import LossScaler
from shardwise.precision.policy import Precision, dtype_named
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.partition import plan_units
from shardwise.sharding.scheduler import Budgets
from shardwise.timeline import Timeline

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
    """Shard a model as a DeepSpeed config asks, and return what trains it. All ranks call it.

    Args:
        args: A namespace whose `deepspeed_config` names the config, if `config` does not.
        model: A torch module or a MindSpore Cell. It is changed in place, and starts from rank 0's weights.
        optimizer: A torch optimizer, or a function from parameters to one. The default is the config's.
        model_parameters: The parameters or groups for an optimizer that is made here. The default is all.
        training_data: An indexable data set, to be dealt out to the ranks.
        lr_scheduler: A scheduler, or a function from the optimizer to one. The default is the config's.
        distributed_port: For starting torch.distributed, if the environment names no port.
        mpu: DeepSpeed's description of sequence groups, for a script that cuts its own batches.
        dist_init_required: If False, torch.distributed must have been started.
        collate_fn: Makes a batch from samples of `training_data`.
        config: A dict, a path, or JSON in base64.
        mesh_param: The same as two sizes: the number of groups, and the ranks in each.
        config_params: Another name for `config`.
        auto: Values for keys that the config leaves "auto", such as `{"lr": 1e-4, "total_num_steps": 1000}`.
        inputs_to_half: The positions and keywords of `forward` to cast to the model's dtype.
        weights: A safetensors file or a folder of weights, which each rank reads one tensor at a time.

    Returns:
        The engine, and its optimizer, data loader and scheduler, each of which may be None.
    """
    platform = None if isinstance(model, Engine) else platform_for(model)
    if platform is None:
        raise ConfigError(f"initialize needs model=<a torch.nn.Module> or a MindSpore Cell, not {type(model).__name__}")
    given, model = model, platform.module
    optimizer, model_parameters, lr_scheduler = map(platform.to_torch, (optimizer, model_parameters, lr_scheduler))
    raw_config = read_config(_the_one_config(args, config, config_params), allow_repeats=True)
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    if isinstance(model, PipelineModule):  # torch refuses an empty list, and a stage may have nothing to train
        model_parameters = list(model.parameters() if model_parameters is None else model_parameters)
        model_parameters = model_parameters or [{"params": []}]
    if optimizer is not None:  # a factory runs first, since "auto" may depend on what it makes
        optimizer = choose_optimizer(optimizer, model_parameters, model, Config())
    job, with_sizes = range(dist.get_world_size()), with_sizes_from(raw_config, mpu, mesh_param)
    with_sizes = with_stages_from(with_sizes, model, mpu)
    for kind in (TensorAxis, ExpertAxis):
        with_sizes = kind.complete(with_sizes, model, mpu)
    raw_config, settings = settle_config(with_sizes, model, optimizer, lr_scheduler, auto or {}, job)
    zero, batch = settings.zero_optimization, solve_batch_sizes(settings, len(job))
    dims = ParallelDims.of(settings, len(job))
    data_ranks = dims.stage(dist.get_rank())
    mesh = mesh_for_stage(zero, data_ranks)
    device = compute_device(model.parameters())
    settings = platform.admit(settings, device)
    precision = Precision.from_config(settings, device)
    compute = Compute(platform, settings, precision, device, inputs_to_half or settings.shardwise.inputs_to_half)
    recomputation = Recomputation(model, settings)
    long_context, members = LongContext(model, settings, mpu), dims.sequence * dims.tensor
    tensor_axis, expert_axis = TensorAxis(model, settings, dims, mpu), ExpertAxis(model, settings, dims, mpu)
    pipeline = PipelineAxis(model, settings, dims, batch) if isinstance(model, PipelineModule) else None
    prepare_reports(settings)
    loader = None
    if training_data is not None:
        collate, drop_last = collate_fn or platform.collate, settings.dataloader_drop_last
        loader = EpochLoader(training_data, batch.micro, collate, data_ranks, drop_last=drop_last, sharing=members)

    inner = choose_optimizer(optimizer, model_parameters, model, settings)
    trained = trained_parameters(inner, model) if inner else set()
    scheduler = choose_scheduler(lr_scheduler, inner, settings)
    timeout = timedelta(seconds=settings.shardwise.timeout_seconds)
    groups = ProcessGroups(data_ranks, device, timeout)
    job_groups = groups if groups.spans_job else ProcessGroups(job, device, timeout)
    groups.stalls.report_after = job_groups.stalls.report_after = settings.shardwise.stall_report_seconds
    groups.shares_memory = job_groups.shares_memory = settings.shardwise.shared_memory
    offload = OffloadPlan(zero, groups.streams)
    divisions = tensor_axis.divisions | expert_axis.divisions
    specs = specs_for(model, trained, mesh, zero, precision, compute.kept_in_fp32, offload, divisions)
    root = platform.describe(specs, trained)
    plans = plan_units(dataclasses.replace(root, is_container=True) if pipeline else root, zero)
    rule = choose_rule(inner, specs, offload, precision, settings) if inner else None

    coordinator = groups.coordinator(enabled=settings.shardwise.rank_agreement)
    everyone = job_groups.coordinator()  # whatever each rank's config says of agreement
    everyone.wait(Call(Level.COLLECTIVE, "initialize"))
    everyone.require_same("config", dict(_config_facts(settings.model_dump(exclude=_MONITORS), "")))
    check_model("initialize", coordinator, model, plans, {"optimizer": type(inner).__name__})
    if pipeline:
        plans = pipeline.find_ties(plans, everyone)
    check_disk = functools.partial(offload.check, coordinator.share_json)
    offload.try_out(coordinator.share_json)

    # Nothing above has changed the model, so after an error there it is as the caller made it.
    values = InitialValues(model, groups, weights)
    budgets = Budgets(
        int(zero.stage3_prefetch_bucket_size), int(zero.stage3_max_live_parameters), int(zero.stage3_max_reuse_distance)
    )
    settle = torch.get_device_module(device).synchronize if settings.wall_clock_breakdown else None
    timeline = Timeline(platform.profiler_range, settle)
    sharded = ShardedModel(platform, groups, coordinator, budgets=budgets, timeline=timeline)
    if job_groups is not groups:
        sharded.job, sharded.job_groups = everyone, job_groups
    agreeing = coordinator if settings.shardwise.rank_agreement else None
    sequence_group = SequenceGroup(groups, dims, Dim.SEQUENCE, agreeing, gathers=zero.stage == 3)
    tensor_group = PeerGroup(groups, dims, Dim.TENSOR, agreeing, gathers=zero.stage == 3)
    expert_group = PeerGroup(groups, dims, Dim.EXPERT, agreeing, gathers=zero.stage == 3)
    tensor_axis.install(tensor_group, sharded)
    expert_axis.install(expert_group, platform)
    sequence_group.has_cut |= dims.coordinate(Dim.PIPELINE, dist.get_rank()) > 0  # the first stage cuts
    long_context.install(sequence_group, platform)
    build_units(
        sharded, plans, values, buffer_dtype=dtype_named(settings.data_types.buffer_dtype), after_unit=check_disk
    )
    if zero.stage == 3:
        platform.watch_generation()
    compute.install()
    recomputation.install(model, platform, groups.streams)
    outer = None
    if inner and rule:
        scaler = LossScaler.from_config(settings.fp16) if precision.needs_loss_scaling else LossScaler()
        choose_again = functools.partial(choose_rule, inner, specs, offload, precision, settings)
        outer = ShardedOptimizer(
            inner, sharded, OptimizerShards(inner, sharded, choose_again, rule), offload, scaler, settings
        )
        platform.wrap(model, "zero_grad", functools.partial(_zero_grad, outer))
    runner = pipeline.install(sharded, compute, offload, outer) if pipeline else None
    engine = Engine(given, sharded, outer, compute, raw_config, settings, batch)
    engine.lr_scheduler, engine.training_dataloader = scheduler, loader
    engine.sequence_group, engine._pipeline = sequence_group, runner
    if isinstance(driver := sharded.driver, BackwardDriver):
        driver.peer_groups = [group for group in (sequence_group, tensor_group, expert_group) if group.size > 1]
        driver.ranks_sharing_loss = members if long_context.members_share_loss else dims.tensor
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
