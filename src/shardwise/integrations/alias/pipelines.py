"""DeepSpeed's other ways to describe a pipeline."""

import math
from collections.abc import Sequence
from typing import Any

from shardwise.parallel.pipeline.module import PipelineModule


class ProcessTopology:
    """Named axes of ranks, from the outermost, with their sizes."""

    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        self.axes, self.dims = list(axes), list(dims)

    def get_axis_names(self) -> list[str]:
        return self.axes

    def get_dim(self, axis: str) -> int:
        return self.dims[self.axes.index(axis)] if axis in self.axes else 0

    def world_size(self) -> int:
        return math.prod(self.dims)


class PipeDataParallelTopology(ProcessTopology):
    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])


class DualPipeVModule(PipelineModule):
    """A `PipelineModule` with `v_shape=True`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, v_shape=True, **kwargs)
