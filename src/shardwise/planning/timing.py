"""How long a step takes, at stated speeds and with nothing overlapped. It is meant for ranking."""

from dataclasses import dataclass

from shardwise.config.batch import solve_batch_sizes
from shardwise.config.schema import Config
from shardwise.planning.activations import mlp_parts, tiles_loss
from shardwise.planning.estimate import Estimate, Job

_BYTES_TO_RESTORE = 4.5  # a 4-bit weight is read, written in half precision, and read again


@dataclass(frozen=True)
class Speeds:
    """What one rank achieves in a second, in operations or bytes. The defaults suit a node of A100s."""

    compute: float = 150e12
    device_memory: float = 1500e9
    within_node: float = 200e9
    between_nodes: float = 12.5e9
    to_host: float = 20e9
    host_memory: float = 100e9
    """Shared by a node's ranks."""
    disk: float = 3e9
    """Shared by a node's ranks."""

    def __str__(self) -> str:
        return (
            f"Step times assume no overlap. A rank has {self.compute / 1e12:g} TFLOP/s and, in GB/s, "
            f"{self.device_memory / 1e9:g} to its memory, {self.within_node / 1e9:g} within a node, "
            f"{self.between_nodes / 1e9:g} between nodes and {self.to_host / 1e9:g} to the host. A node has "
            f"{self.host_memory / 1e9:g} to its memory and {self.disk / 1e9:g} to its disk."
        )


def step_seconds(job: Job, config: Config, estimate: Estimate, speeds: Speeds) -> float:
    # A pipeline's stages share the work, and wait while it fills and empties.
    stages, accumulation = config.pipeline.size, solve_batch_sizes(config, job.ranks).accumulation
    operations, read = (work / stages * (accumulation + stages - 1) / accumulation for work in _work(job, config))
    return (
        operations / speeds.compute
        + (read + estimate.updated_on_device) / speeds.device_memory
        + (estimate.traffic - estimate.traffic_between_nodes) / speeds.within_node
        + estimate.traffic_between_nodes / speeds.between_nodes
        + (estimate.offload_traffic - estimate.disk_traffic) / speeds.to_host
        + job.ranks_per_node * (estimate.updated_on_host / speeds.host_memory + estimate.disk_traffic / speeds.disk)
    )


def _work(job: Job, config: Config) -> tuple[float, float]:
    """A rank's operations in a step, and the bytes of weights that it reads for them."""
    outline, own, batch = job.outline, config.shardwise, solve_batch_sizes(config, job.ranks)
    parts = config.tensor_parallel.size
    mlps = 3 * outline.layers * outline.hidden * outline.inner / mlp_parts(config)
    head = outline.vocabulary * outline.hidden / (1 if tiles_loss(config) else parts)
    body = mlps + outline.layers * outline.hidden * outline.attention_width / parts or outline.parameters / parts
    passes = 3 if outline.method == "full" else 2  # a frozen weight needs no gradient
    in_body = (passes + own.recompute_activations) * body + own.tiled_mlp * mlps
    in_head = (passes + (own.tiled_loss and config.fp16.enabled)) * head
    scores = (3 + own.recompute_activations) * outline.layers * outline.hidden * job.sequence_length / parts
    tokens = batch.micro * batch.accumulation * job.sequence_length / config.sequence_parallel_size
    read = in_body * (_BYTES_TO_RESTORE if outline.method == "QLoRA" else 2) + 2 * in_head
    return 2 * tokens * (in_body + in_head + scores), batch.accumulation * read
