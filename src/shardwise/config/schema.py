"""The typed schema of every key that has an effect."""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

_DTYPE_SPELLINGS = {
    **dict.fromkeys(["fp32", "float32", "float"], "float32"),
    **dict.fromkeys(["fp16", "float16", "half"], "float16"),
    **dict.fromkeys(["bf16", "bfp16", "bfloat16"], "bfloat16"),
}


def _dtype_name(value: object) -> object:
    return _DTYPE_SPELLINGS.get(str(value).lower().removeprefix("torch."), value)


def _lower_case(value: object) -> str:
    return str(value).lower()


def _rounded(value: float) -> int:
    if not math.isfinite(value):
        raise ValueError("must be a finite number")
    return round(value)


def _known_as(*names: str, default: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


DtypeName = Annotated[Literal["float32", "float16", "bfloat16"], BeforeValidator(_dtype_name)]
# "auto" formulas give fractions, such as 0.9 x hidden size squared.
ElementCount = Annotated[NonNegativeFloat, AfterValidator(_rounded)]


class Block(BaseModel):
    """One JSON object of the config. Unknown keys are kept, so that they can be reported."""

    model_config = ConfigDict(extra="allow", frozen=True)
    hints: ClassVar[frozenset[str]] = frozenset()
    """Keys that tune DeepSpeed's implementation and mean nothing here."""


class Fp16(Block):
    enabled: bool = False
    auto_cast: bool = False
    loss_scale: NonNegativeFloat = 0
    initial_scale_power: int = Field(default=16, ge=-126, le=127)
    loss_scale_window: PositiveInt = 1000
    hysteresis: int = Field(default=2, ge=0)
    consecutive_hysteresis: bool = False
    min_loss_scale: NonNegativeFloat = 1
    fp16_master_weights_and_grads: bool = False


class Bf16(Block):
    # Gradients are always folded into their accumulator at once, so both values of immediate_grad_update agree.
    hints = frozenset({"immediate_grad_update"})

    enabled: bool = False
    auto_cast: bool = False
    check_grad_overflow: bool = True
    bf16_master_weights_and_grads: bool = False
    bf16_optimizer_states: bool = False

    @model_validator(mode="after")
    def _states_follow_masters(self) -> "Bf16":
        if self.bf16_optimizer_states and not self.bf16_master_weights_and_grads:
            raise ValueError("bf16_optimizer_states needs bf16_master_weights_and_grads")
        return self


class TorchAutocast(Block):
    hints = frozenset({"lower_precision_safe_modules"})

    enabled: bool = False
    dtype: Annotated[Literal["float16", "bfloat16"], BeforeValidator(_dtype_name)] | None = None


class DataTypes(Block):
    grad_accum_dtype: DtypeName | None = None
    buffer_dtype: DtypeName | None = None
    keep_in_fp32_modules: Literal["auto"] | list[str] = "auto"


class Offload(Block):
    """Where one kind of state rests."""

    hints = frozenset({"max_in_cpu"})

    device: Annotated[Literal["none", "cpu", "nvme"], BeforeValidator(_lower_case)] = "none"
    nvme_path: str | None = None
    pin_memory: bool = False
    buffer_count: PositiveInt = 4
    buffer_size: Annotated[int, BeforeValidator(lambda size: _rounded(float(size))), Field(gt=0)] | None = None


class OffloadOptimizer(Offload):
    hints = frozenset({"fast_init", "pipeline", "pipeline_read", "pipeline_write"})

    ratio: float = Field(default=1.0, ge=0, le=1)


class Zero(Block):
    hints = frozenset(
        {
            "allgather_bucket_size",
            "allgather_partitions",
            "contiguous_gradients",
            "elastic_checkpoint",
            "ignore_unused_parameters",
            "load_from_fp32_weights",
            "mics_hierarchical_params_gather",
            "overlap_comm",
            "reduce_scatter",
            "round_robin_gradients",
            "sub_group_size",
        }
    )

    stage: int = Field(default=0, ge=0, le=3)
    reduce_bucket_size: ElementCount = 5e8
    mics_shard_size: int = -1
    zero_hpz_partition_size: PositiveInt = 1
    stage3_prefetch_bucket_size: ElementCount = 1
    stage3_param_persistence_threshold: ElementCount = 1e5
    stage3_max_live_parameters: ElementCount = 1e9
    stage3_max_reuse_distance: ElementCount = 0
    stage3_gather_16bit_weights_on_model_save: bool = _known_as(
        "stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save", default=False
    )
    offload_optimizer: OffloadOptimizer = OffloadOptimizer()
    offload_param: Offload = Offload()

    @model_validator(mode="before")
    @classmethod
    def _old_spellings(cls, value: object) -> object:
        if not isinstance(value, dict):
            return {"stage": int(value)} if isinstance(value, bool) else value
        block = {key: item for key, item in value.items() if item is not None}
        pinned = block.pop("cpu_offload_use_pin_memory", False)
        for old in ("cpu_offload", "cpu_offload_param", "cpu_offload_params"):
            if block.pop(old, False):
                new = "offload_optimizer" if old == "cpu_offload" else "offload_param"
                block.setdefault(new, {"device": "cpu", "pin_memory": pinned})
        return block


class NamedWithParams(Block):
    """An optimizer or a scheduler."""

    hints = frozenset({"legacy_fusion"})

    type: str
    params: dict[str, Any] = Field(default_factory=dict)


class Checkpoint(Block):
    use_node_local_storage: bool = False


class Trace(Block):
    path: str
    first_step: PositiveInt = 3
    steps: PositiveInt = 2


class Shardwise(Block):
    """Our own options. DeepSpeed ignores the block, so the file still works there."""

    inputs_to_half: list[int | str] = Field(default_factory=list)
    cpu_fp32_matmul: Literal["auto"] | bool = "auto"
    fused_step: bool = True
    max_consecutive_skips: PositiveInt = 25
    rank_agreement: bool = True
    timeout_seconds: PositiveFloat = 1800
    trace: Trace | None = None
    background_save: bool = False
    keep_last_checkpoints: PositiveInt | None = None


class Config(Block):
    hints = frozenset(
        {
            "disable_allgather",
            "gradient_predivide_factor",
            "prescale_gradients",
            "sparse_gradients",
            "zero_allow_untested_optimizer",
            "zero_force_ds_cpu_optimizer",
        }
    )

    train_batch_size: PositiveInt | None = None
    train_micro_batch_size_per_gpu: PositiveInt | None = None
    gradient_accumulation_steps: PositiveInt | None = None
    managed_gradient_accumulation: bool = True
    gradient_allreduce_op: Literal["mean", "sum"] = "mean"
    gradient_clipping: NonNegativeFloat = 1.0
    dataloader_drop_last: bool = False
    optimizer: NamedWithParams | None = None
    scheduler: NamedWithParams | None = None
    fp16: Fp16 = Fp16()
    bf16: Bf16 = _known_as("bf16", "bfloat16", default=Bf16())
    torch_autocast: TorchAutocast = TorchAutocast()
    data_types: DataTypes = DataTypes()
    communication_data_type: DtypeName | None = None
    zero_optimization: Zero = Zero()
    steps_per_print: PositiveFloat | None = None  # Accelerate writes infinity
    wall_clock_breakdown: bool = False
    checkpoint: Checkpoint = Checkpoint()
    shardwise: Shardwise = Shardwise()

    @field_validator("optimizer", "scheduler", mode="before")
    @classmethod
    def _empty_means_absent(cls, value: object) -> object:
        return value or None

    @model_validator(mode="after")
    def _one_half_precision(self) -> "Config":
        if self.fp16.enabled and self.bf16.enabled:
            raise ValueError("fp16.enabled and bf16.enabled are both true; choose one")
        return self
