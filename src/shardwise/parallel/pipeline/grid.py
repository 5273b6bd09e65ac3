"""A rank's place in a pipelined job, under DeepSpeed's names."""

from dataclasses import dataclass

from shardwise.distributed.dims import Dim, ParallelDims


@dataclass(frozen=True)
class Grid:
    """Ranks with the same data-parallel rank must be given the same batches."""

    dims: ParallelDims
    global_rank: int

    def get_data_parallel_rank(self) -> int:
        return self.dims.coordinate(Dim.DATA, self.global_rank)

    def get_data_parallel_world_size(self) -> int:
        return self.dims.data

    def get_pipe_parallel_rank(self) -> int:
        return self.dims.coordinate(Dim.PIPELINE, self.global_rank)

    def get_pipe_parallel_world_size(self) -> int:
        return self.dims.pipeline

    get_data_parallel_id = get_data_parallel_rank
    get_stage_id = get_pipe_parallel_rank
