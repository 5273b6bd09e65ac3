"""What `initialize` checks and connects for a `PipelineModule`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from shardwise.config.batch import BatchSizes
from shardwise.config.schema import Config
from shardwise.distributed.coordinator import Coordinator
from shardwise.distributed.dims import ParallelDims
from shardwise.engine.activations import checkpoint
from shardwise.engine.compute import Compute
from shardwise.engine.pipeline import PipelineRunner
from shardwise.errors import ConfigError
from shardwise.offload.plan import OffloadPlan
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.parallel.pipeline.grid import Grid
from shardwise.parallel.pipeline.link import Link
from shardwise.parallel.pipeline.module import PipelineModule
from shardwise.parallel.pipeline.schedule import training_ticks
from shardwise.parallel.pipeline.ties import Ties
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.partition import UnitPlan

# The first of each is the default.
_SCHEDULES = {
    "neither chunks_per_stage nor v_shape": ("1F1B", "GPipe"),
    "chunks_per_stage=2 or more": ("Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"),
    "v_shape=True": ("DualPipeV", "ZBVZeroBubble"),
}


def with_stages_from(raw: Mapping[str, Any], model: nn.Module, mpu: Any) -> Any:
    """The config, with `pipeline.stages` as the model has it."""
    section = raw.get("pipeline") or {}
    if not isinstance(section, Mapping):
        return raw
    if any(isinstance(inner, PipelineModule) for inner in model.modules() if inner is not model):
        raise ConfigError("a PipelineModule must be the whole model, and not a part of it")
    stages = model.num_stages if isinstance(model, PipelineModule) else 1
    if stages > 1 and mpu is not None:
        raise ConfigError("mpu does not combine with a pipeline; use the config's tensor_parallel section")
    if (given := section.get("stages")) in (None, 0, "auto"):
        return raw if stages == 1 else {**raw, "pipeline": {**section, "stages": stages}}
    if str(given) != str(stages):
        has = f"has num_stages {stages}" if isinstance(model, PipelineModule) else "is no PipelineModule"
        raise ConfigError(f"pipeline.stages is {given}, but the model {has}")
    return raw


class PipelineAxis:
    """Building it changes nothing, and refuses what the pipeline cannot do."""

    def __init__(self, module: PipelineModule, config: Config, dims: ParallelDims, batch: BatchSizes) -> None:
        self._module, self._config, self._dims = module, config, dims
        self._ties: Ties
        plain, looped, v_shaped = _SCHEDULES.values()
        fitting = v_shaped if module.v_shape else looped if len(module.chunks) > 1 else plain
        self._schedule = config.pipeline.schedule or fitting[0]
        if self._schedule not in fitting:
            needed = next(arguments for arguments, names in _SCHEDULES.items() if self._schedule in names)
            raise ConfigError(f"pipeline.schedule {self._schedule} needs a PipelineModule that is built with {needed}")
        training_ticks(self._schedule, module.stage_of_chunk, batch.accumulation, module.stage_id)

    def find_ties(self, plans: Sequence[UnitPlan], job: Coordinator) -> list[UnitPlan]:
        """The plans as tied parameters need them. Collective over the job."""
        job.require_same("pipeline", {"cut": f"at layers {self._module.parts}, {self._module.stage_of_chunk}"})
        self._ties = Ties(self._module, plans, job, self._dims)
        return self._ties.set_apart(plans)

    def install(
        self, model: ShardedModel, compute: Compute, offload: OffloadPlan, optimizer: ShardedOptimizer | None
    ) -> PipelineRunner:
        """Connect the stages, once each has built its units. Collective over the job."""
        module, config = self._module, self._config
        interval = config.pipeline.activation_checkpoint_interval or module.activation_checkpoint_interval
        module.activation_checkpoint_interval = interval or int(config.shardwise.recompute_activations)
        module.activation_checkpoint_func = module.activation_checkpoint_func or checkpoint
        module.grid = Grid(self._dims, module.global_rank)
        model.job_barrier("the end of sharding")
        if module.num_stages > 1:  # a rank that served ahead could wait for a pass whose input it has yet to send
            model.coordinator.never_replay()
        link = Link(model.job_groups, self._dims)
        self._ties.copy_first_values(link)
        runner = PipelineRunner(module, model, compute, offload, link, self._ties, self._schedule)
        if optimizer:
            optimizer.add_stages = runner.add_stages
        return runner
