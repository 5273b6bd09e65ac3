"""The `tensor_parallel` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import field_validator, model_validator

from shardwise.config.block import Block, key
from shardwise.config.value_types import ANY_CASE, Count, Flag, PositiveCount, Whole


class LayerRule(Block):
    """One of `layer_specs`."""

    patterns: list[str]
    partition_type: Annotated[Literal["column", "row", "skip"], ANY_CASE] = "column"
    shape: list[Whole | list[PositiveCount]] | None = None
    partition_dim: Count | None = None
    model_types: list[str] | None = None
    gather_output: Flag = False
    grad_allreduce: Flag = False
    """Whole parameters get the right gradient without it."""

    @field_validator("patterns")
    @classmethod
    def _compile(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"has {pattern!r}, which is no regular expression: {error}") from None
        return patterns


class PartitionConfig(Block):
    use_default_specs: Flag = key(True, "Layers that `layer_specs` does not match follow the model's own plan.")
    layer_specs: list[dict[str, Any]] = key([], "Rules by parameter name. The first that matches applies.")
    strict_mode: Flag = key(False, "A linear layer without a rule is an error.")

    @field_validator("layer_specs")
    @classmethod
    def _typed(cls, specs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [LayerRule.model_validate(spec).model_dump() for spec in specs]

    @property
    def rules(self) -> list[LayerRule]:
        return [LayerRule.model_validate(spec) for spec in self.layer_specs]


class Tp(Block):
    tp_size: Count = key(1, "1, or the same as `autotp_size`.")


class TensorParallel(Block):
    autotp_size: Count = key(0, "The number of consecutive ranks that split each layer. 0 and 1 are off.")
    partition_config: PartitionConfig = key(PartitionConfig(), "Which layers to split, and how.")
    vocab_parallel_lm_head: Flag | None = key(None, "Split the head by vocabulary. By default the rules decide.")
    vocab_parallel_embedding: Flag | None = key(None, "The same for the input embedding. A tied one follows its head.")
    tp: Tp = key(Tp(), "DeepSpeed's record of the size.")

    @model_validator(mode="after")
    def _has_one_size(self) -> "TensorParallel":
        if self.tp.tp_size > 1 and self.tp.tp_size != self.size:
            raise ValueError(
                f"has tp.tp_size {self.tp.tp_size}, but autotp_size {self.autotp_size}; set only the latter"
            )
        return self

    @property
    def size(self) -> int:
        return max(1, self.autotp_size)


def counting_groups_once(config: Any, size: int, ranks: int) -> Any:
    """DeepSpeed, Trainer and Accelerate count each rank of a tensor group as if it had a batch of its own."""
    keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    total, micro, accumulation = (int(text) if (text := str(config.get(key))).isdecimal() else 0 for key in keys)
    if size > 1 and total and total == micro * accumulation * ranks and not ranks % size:
        return {**config, "train_batch_size": total // size}
    return config


_TUNING = "tunes DeepSpeed's implementation"
HINTS = {
    f"tensor_parallel.{name}": text
    for name, text in {
        "dtype": "the fp16 and bf16 sections choose the dtype",
        "preset_model": "the model's own plan is used",
        "vocab_parallel_ce_backend": "the model computes its loss from whole logits",
        "tp_overlap_comm": _TUNING,
        "keep_module_on_host": _TUNING,
        "tp.tp_grain_size": _TUNING,
        "partition_config.tp_size": "autotp_size gives the size",
        "partition_config.embedding_partition_dim": "embeddings are split by vocabulary",
        "partition_config.lm_head_patterns": "a head follows its rule, like any layer",
    }.items()
}
REFUSED = {
    f"tensor_parallel.{name}": text
    for name, text in {
        "injection_policy_tuple": "name the layers in partition_config",
        "kernel_inject": "it is for inference",
        "replace_with_kernel_inject": "it is for inference",
        "tp.mpu": "pass mpu to initialize",
        "tp.tp_group": "groups are autotp_size consecutive ranks",
    }.items()
}
