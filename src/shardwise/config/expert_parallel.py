"""The `expert_parallel` section."""

from shardwise.config.block import Block, key
from shardwise.config.value_types import Count


class ExpertParallel(Block):
    autoep_size: Count = key(0, "The number of ranks in a group.")

    @property
    def size(self) -> int:
        return max(1, self.autoep_size)


HINTS: dict[str, str] = {}
REFUSED: dict[str, str] = {}
