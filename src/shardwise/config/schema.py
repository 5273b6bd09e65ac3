"""The typed schema of every key that has an effect. The reference page and the JSON Schema are made from it."""

import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.fields import FieldInfo

from shardwise.config.block import Block
from shardwise.config.block import key as _key
from shardwise.config.expert_parallel import ExpertParallel
from shardwise.config.pipeline import Pipeline
from shardwise.config.tensor_parallel import TensorParallel
from shardwise.config.value_types import (
    ANY_CASE,
    AS_NUMBER,
    Amount,
    AmountOrInfinity,
    Count,
    DtypeName,
    ElementCount,
    Flag,
    HalfName,
    PathName,
    PositiveAmount,
    PositiveCount,
    Whole,
)


class Fp16(Block):
    enabled: Flag = _key(False, "Compute in float16, with float32 masters and a loss scale.")
    auto_cast: Flag = _key(False, "Cast the floating-point inputs of `forward` to the model's dtype.")
    loss_scale: Amount = _key(0, "A fixed loss scale. 0 makes it dynamic.")
    initial_scale_power: Annotated[int, Field(ge=-126, le=127), AS_NUMBER] = _key(16, "The first scale is 2 to this.")
    loss_scale_window: PositiveCount = _key(1000, "Steps without overflow before the scale doubles.")
    hysteresis: Count = _key(2, "Overflows before the scale halves.")
    consecutive_hysteresis: Flag = _key(False, "Count only overflows in a row.")
    min_loss_scale: Amount = _key(1, "The lowest scale. An overflow there is an error.")
    fp16_master_weights_and_grads: Flag = _key(False, "Keep no float32 masters. Needs Adam or AdamW.")


class Bf16(Block):
    enabled: Flag = _key(False, "Compute in bfloat16, with float32 masters.")
    auto_cast: Flag = _key(False, "Cast the floating-point inputs of `forward` to the model's dtype.")
    check_grad_overflow: Flag = _key(True, "Skip a step whose gradients are not finite.")
    bf16_master_weights_and_grads: Flag = _key(False, "Keep no float32 masters. Needs Adam or AdamW.")
    bf16_optimizer_states: Flag = _key(False, "Keep Adam's moments in bfloat16. Needs the key above.")


class TorchAutocast(Block):
    enabled: Flag = _key(False, "Run `forward` under `torch.autocast`.")
    dtype: HalfName | None = _key(None, "By default torch's choice for the device. float16 uses `fp16`'s loss scale.")


class Amp(Block):
    enabled: Flag = _key(False, "Apex's mixed precision, run as `torch_autocast` in float16 with a loss scale.")
    opt_level: Annotated[Literal["o0", "o1", "o2", "o3"], ANY_CASE] = _key("o1", "O0 is off. The others run alike.")
    loss_scale: Annotated[Literal["dynamic"], ANY_CASE] | PositiveAmount = _key("dynamic", "The loss scale.")


class DataTypes(Block):
    grad_accum_dtype: DtypeName | None = _key(None, "The dtype that gradients add up in. By default the model's.")
    buffer_dtype: DtypeName | None = _key(None, "Cast floating-point buffers to this.")
    keep_in_fp32_modules: Literal["auto"] | list[str] = _key(
        "auto", 'Patterns of parameter names that stay float32. "auto" takes those that a transformers model names.'
    )


class Offload(Block):
    """Where one kind of state rests."""

    device: Annotated[Literal["none", "cpu", "nvme"], ANY_CASE] = _key("none", "Host memory or disk.")
    nvme_path: PathName | None = _key(None, 'A local folder, for "nvme".')
    pin_memory: Flag = _key(False, "Use page-locked host memory.")
    buffer_count: PositiveCount = _key(4, "Buffers that state passes through.")
    buffer_size: Annotated[ElementCount, Field(gt=0)] | None = _key(None, "Elements in each buffer.")


class OffloadOptimizer(Offload):
    ratio: Annotated[float, Field(ge=0, le=1), AS_NUMBER] = _key(1.0, "The share of the state to offload.")


class Zero(Block):
    stage: Annotated[int, Field(ge=0, le=3), AS_NUMBER] = _key(
        0, "1 shards masters and optimizer state, 2 gradients too, and 3 weights too."
    )
    reduce_bucket_size: ElementCount = _key(
        500_000_000, "Elements that share one reduction, capped at 4,194,304. A unit is never split."
    )
    mics_shard_size: Whole = _key(-1, "Shard within groups of this many ranks, and replicate across the groups.")
    zero_hpz_partition_size: Count = _key(1, "At stage 3, shard weights within groups of this many ranks.")
    stage3_prefetch_bucket_size: ElementCount = _key(
        1, "Elements to gather ahead. Any positive value allows at least one unit, so the default is one unit ahead."
    )
    stage3_param_persistence_threshold: ElementCount = _key(100_000, "Parameters up to this size stay whole.")
    stage3_max_live_parameters: ElementCount = _key(10**9, "The most elements to prefetch or keep for backward.")
    stage3_max_reuse_distance: ElementCount = _key(
        0, "Keep a unit that backward needs within this many elements. 0 saves memory; DeepSpeed's default is 1e9."
    )
    stage3_gather_16bit_weights_on_model_save: Flag = _key(False, "Tells frameworks to save whole weights at stage 3.")
    offload_optimizer: OffloadOptimizer = _key(OffloadOptimizer(), "Where masters and optimizer state rest.")
    offload_param: Offload = _key(Offload(), "Where weight shards rest at stage 3.")


class NamedWithParams(Block):
    """An optimizer or a scheduler."""

    type: str = Field(description="Its name, in any letter case.")
    params: dict[str, Any] = Field(default_factory=dict, description="Its arguments.")


class ActivationCheckpointing(Block):
    cpu_checkpointing: Flag = _key(False, "Keep the inputs of checkpointed functions in host memory.")


class Compile(Block):
    enabled: Flag | None = _key(None, "Compile the units. By default, on if `backend` is given or `disable` is false.")
    disable: Flag | None = _key(None, "The opposite of `enabled`.")
    deepcompile: Flag | None = _key(None, "The same as `enabled`.")
    backend: str | None = _key(None, "For `torch.compile`.")
    mode: str | None = _key(None, "For `torch.compile`.")
    dynamic: Flag | None = _key(None, "For `torch.compile`.")
    fullgraph: Flag | None = _key(None, "For `torch.compile`.")
    kwargs: dict[str, Any] = _key({}, "Further arguments for `torch.compile`.")

    @property
    def options(self) -> dict[str, Any] | None:
        """The arguments for `torch.compile`, or None if it is off."""
        switches = [on for on in (self.enabled, self.deepcompile) if on is not None]
        if self.disable or not (any(switches) if switches else self.disable is False or self.backend):
            return None
        return self.model_dump(include={"backend", "mode", "dynamic", "fullgraph"}, exclude_none=True) | self.kwargs


class FileMonitor(Block):
    enabled: Flag = _key(False, "Log every step, on rank 0.")
    output_path: PathName = _key("", "Logs go to `output_path/job_name`.")
    job_name: PathName = _key("DeepSpeedJobName", "The name of the run's folder.")


class Wandb(Block):
    enabled: Flag = _key(False, "Log every step, on rank 0, to the script's run or else to a new one.")
    project: str = _key("deepspeed", "For `wandb.init`.")
    group: str | None = _key(None, "For `wandb.init`.")
    team: str | None = _key(None, "The `entity` of `wandb.init`.")


class Checkpoint(Block):
    use_node_local_storage: Flag = _key(False, "The nodes share no file system.")


class Trace(Block):
    path: PathName = Field(description="The folder for one Chrome trace a rank.")
    first_step: PositiveCount = _key(3, "The first step to record, counted from 1.")
    steps: PositiveCount = _key(2, "How many steps to record.")


class FlopsProfiler(Block):
    enabled: Flag = _key(False, "Count the FLOPs of one step's forward passes on rank 0, and print them.")
    profile_step: Count = _key(1, "How many updates to let pass first.")
    module_depth: Whole = _key(-1, "How deep into the model to report. -1 is no limit.")
    top_modules: Count = _key(1, "How many classes of module to name at each depth.")
    detailed: Flag = _key(True, "Add a line for each module.")
    output_file: PathName | None = _key(None, "Write there instead.")
    recompute_fwd_factor: Amount = _key(0, "The share of forward that backward runs again.")


class AutoSave(Block):
    path: PathName = Field(description="The folder, as for `save_checkpoint`.")
    every_steps: PositiveCount | None = _key(None, "Save after each update whose number is a multiple of this.")
    every_minutes: PositiveAmount | None = _key(None, "Save after the first update this long after the last such save.")
    on_signals: Flag = _key(True, "After SIGUSR1 or SIGTERM on any rank, save at the next update. SIGTERM then exits.")


class Shardwise(Block):
    strict: Flag = _key(False, "Treat warnings about the config as errors.")
    recompute_activations: Flag = _key(False, "Checkpoint the activations of each of the model's blocks.")
    offload_activations: Flag = _key(False, "Keep what forward saves for backward in host memory.")
    tiled_loss: Flag = _key(False, "Compute a transformers causal model's head and loss a tile of tokens at a time.")
    tiled_mlp: Flag = _key(False, "Compute a transformers model's MLPs a tile of tokens at a time.")
    tile_size: PositiveCount | None = _key(None, "Tokens in a tile. By default it suits the device and vocabulary.")
    inputs_to_half: list[int | str] = _key([], "Positions and keywords of `forward` to cast to the model's dtype.")
    cpu_fp32_matmul: Literal["auto"] | Flag = _key(
        "auto", 'On a CPU, multiply half-precision matrices in float32. "auto" does so where that is faster.'
    )
    fused_step: Flag = _key(True, "Use the fused update where one fits. If false, call the optimizer's own `step`.")
    max_consecutive_skips: PositiveCount = _key(
        25, "Without a dynamic loss scale, stop after this many steps in a row with non-finite gradients."
    )
    rank_agreement: Flag = _key(True, "Ranks agree before they communicate. Switch off only if they never diverge.")
    shared_memory: Flag = _key(True, "CPU ranks on one Linux host exchange weights and gradients through memory.")
    timeout_seconds: Annotated[float, Field(gt=0, le=1e9), AS_NUMBER] = _key(1800, "How long to wait for a rank.")
    stall_report_seconds: PositiveAmount = _key(60, "After a wait this long, print the missing ranks and their stacks.")
    trace: Trace | None = _key(None, "Record some steps with torch's profiler.")
    peak_tflops: PositiveAmount | None = _key(None, "One rank's peak TFLOP/s. That of common GPUs is known.")
    background_save: Flag = _key(False, "Write checkpoints while training goes on.")
    auto_save: AutoSave | None = _key(None, "Save checkpoints without a call in the script.")
    keep_last_checkpoints: PositiveCount | None = _key(None, "After a save, delete all but this many checkpoints.")


class Config(Block):
    train_batch_size: PositiveCount | None = _key(None, "Micro batch x accumulation steps x data-parallel ranks.")
    train_micro_batch_size_per_gpu: PositiveCount | None = _key(None, "Samples in one forward on one rank.")
    gradient_accumulation_steps: PositiveCount | None = _key(None, "Micro-batches in an update. 1 unless implied.")
    sequence_parallel_size: PositiveCount = _key(1, "Split each sequence among this many ranks, which share a batch.")
    data_parallel_size: PositiveCount | None = _key(
        None, "Ranks / `sequence_parallel_size`. If it is given, the script cuts the sequences, as on DeepSpeed."
    )
    managed_gradient_accumulation: Flag = _key(True, "If false, every `step` updates.")
    gradient_allreduce_op: Annotated[Literal["mean", "sum"], ANY_CASE] = _key("mean", "How ranks' gradients combine.")
    gradient_clipping: AmountOrInfinity = _key(1.0, "The limit of the gradients' global L2 norm. 0 is no limit.")
    dataloader_drop_last: Flag = _key(False, "Drop the last, short batch of `training_data`.")
    communication_data_type: DtypeName | None = _key(None, "The dtype that gradients travel in. By default their own.")
    steps_per_print: AmountOrInfinity | None = _key(None, "Print the rate, loss scale and speed this often.")
    wall_clock_breakdown: Flag = _key(False, "Print where each step's time goes.")
    optimizer: NamedWithParams | None = _key(None, "Used unless `initialize` is given an optimizer.")
    scheduler: NamedWithParams | None = _key(None, "Used unless `initialize` is given a scheduler.")
    fp16: Fp16 = _key(Fp16(), "Mixed precision in float16.")
    bf16: Bf16 = _key(Bf16(), "Mixed precision in bfloat16.")
    torch_autocast: TorchAutocast = _key(TorchAutocast(), "Mixed precision with the weights left as they are.")
    amp: Amp = _key(Amp(), "An older way to ask for autocast.")
    data_types: DataTypes = _key(DataTypes(), "Exceptions to the model's dtype.")
    zero_optimization: Zero = _key(Zero(), "What is sharded, and where it rests. `true` means stage 1.")
    tensor_parallel: TensorParallel = _key(TensorParallel(), "Split each layer among ranks that share a batch.")
    expert_parallel: ExpertParallel = _key(ExpertParallel(), "Deal a mixture's experts out to the ranks.")
    pipeline: Pipeline = _key(Pipeline(), "Options for a `PipelineModule`.")
    activation_checkpointing: ActivationCheckpointing = _key(
        ActivationCheckpointing(), "Options for `shardwise.checkpointing.checkpoint` and `recompute_activations`."
    )
    compile: Compile = _key(Compile(), "`torch.compile`, applied by `initialize`.")
    tensorboard: FileMonitor = _key(FileMonitor(), "TensorBoard event files. Needs `shardwise[tensorboard]`.")
    csv_monitor: FileMonitor = _key(FileMonitor(), "One CSV file for each quantity.")
    wandb: Wandb = _key(Wandb(), "Weights & Biases. Needs `shardwise[wandb]`.")
    flops_profiler: FlopsProfiler = _key(FlopsProfiler(), "FLOPs by module.")
    checkpoint: Checkpoint = _key(Checkpoint(), "Saving and loading.")
    shardwise: Shardwise = _key(Shardwise(), "Our own options. DeepSpeed ignores the block.")

    @property
    def ranks_sharing_batch(self) -> int:
        return self.pipeline.size * self.sequence_parallel_size * self.tensor_parallel.size

    @property
    def script_cuts_sequences(self) -> bool:
        """The engine then only makes the groups, and adds up the gradients within each."""
        return self.sequence_parallel_size > 1 and self.data_parallel_size is not None


def block_of(field: FieldInfo) -> type[Block] | None:
    kinds: tuple[Any, ...] = (field.annotation, *typing.get_args(field.annotation))
    return next((kind for kind in kinds if Block in getattr(kind, "__mro__", ())), None)


def _fields(block: type[Block], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for key, field in block.model_fields.items():
        yield prefix + key, field
        if inner := block_of(field):
            yield from _fields(inner, f"{prefix}{key}.")


FIELDS = dict(_fields(Config, ""))
"""Every key, by dotted name."""
