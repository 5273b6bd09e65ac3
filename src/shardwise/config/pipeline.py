"""The `pipeline` section."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator

from shardwise.config.block import Block, key
from shardwise.config.value_types import Count

ScheduleName = Literal[
    "1F1B", "GPipe", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "DualPipeV", "ZBVZeroBubble"
]
_SPELLINGS = {name.lower(): name for name in get_args(ScheduleName)}


def _schedule_name(value: object) -> object:
    return _SPELLINGS.get(str(value).strip().lower(), value)


class Pipeline(Block):
    stages: Count = key(0, "The number of stages. 0 takes it from the `PipelineModule`, which any other must match.")
    schedule: Annotated[ScheduleName, BeforeValidator(_schedule_name)] | None = key(
        None, "The order of forwards and backwards. The default is 1F1B, or what the module's chunks need."
    )
    activation_checkpoint_interval: Count = key(
        0, "Recompute runs of so many layers in backward. 0 leaves it to the `PipelineModule`."
    )

    @property
    def size(self) -> int:
        return max(1, self.stages)


HINTS: dict[str, str] = {
    "pipeline.partition": "the PipelineModule's partition_method decides",
    "pipeline.seed_layers": "the PipelineModule's seed_layers decides",
    "pipeline.use_reentrant": "both values give the same numbers",
    "pipeline.pipe_partitioned": "activations travel whole",
    "pipeline.grad_partitioned": "gradients travel whole",
}
REFUSED: dict[str, str] = {}
