"""The batch triangle: total = micro batch x accumulation x ranks, where ranks that share a batch count as one."""

import math
from dataclasses import dataclass

from shardwise.config.schema import Config
from shardwise.errors import ConfigError


@dataclass(frozen=True)
class BatchSizes:
    total: int
    micro: int
    accumulation: int


def data_parallel_size(config: Config, world_size: int) -> int:
    """How many different batches the ranks work on at once."""
    size, rest = divmod(world_size, config.ranks_sharing_batch)
    sizes = {
        "pipeline.stages": config.pipeline.size,
        "sequence_parallel_size": config.sequence_parallel_size,
        "tensor_parallel.autotp_size": config.tensor_parallel.size,
    }
    sharing = " x ".join(f"{name} {value}" for name, value in sizes.items() if value > 1) or "sequence_parallel_size 1"
    if rest:
        raise ConfigError(f"{sharing} does not divide the {world_size} rank(s) of this job")
    if config.data_parallel_size not in (None, size):
        raise ConfigError(
            f"data_parallel_size {config.data_parallel_size} x {sharing} is not the {world_size} rank(s) of this job"
        )
    if (with_own_tokens := size * config.sequence_parallel_size) % config.expert_parallel.size:
        raise ConfigError(
            f"expert_parallel.autoep_size {config.expert_parallel.size} does not divide the {with_own_tokens} "
            "rank(s) that have the same layers and different tokens"
        )
    return size


def solve_batch_sizes(config: Config, world_size: int) -> BatchSizes:
    world_size = data_parallel_size(config, world_size)
    total = config.train_batch_size
    micro = config.train_micro_batch_size_per_gpu
    accumulation = config.gradient_accumulation_steps
    if micro is None:
        if total is None:
            raise ConfigError("the config needs train_batch_size or train_micro_batch_size_per_gpu")
        micro = max(1, total // (world_size * (accumulation or 1)))
    if accumulation is None:
        accumulation = 1 if total is None else max(1, total // (world_size * micro))
    product = micro * accumulation * world_size
    if total not in (None, product):
        ranks = "group(s) of ranks" if config.ranks_sharing_batch > 1 else "rank(s)"
        raise ConfigError(
            f"train_batch_size is {total}, but train_micro_batch_size_per_gpu {micro} "
            f"x gradient_accumulation_steps {accumulation} x {world_size} {ranks} is {product}"
        )
    return BatchSizes(product, micro, accumulation)


def smallest_world_size(config: Config) -> int:
    """If the config fits any number of ranks, it fits this one."""
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    members = config.ranks_sharing_batch
    if config.data_parallel_size:
        return members * config.data_parallel_size
    if total and micro and config.gradient_accumulation_steps:
        return members * max(1, total // (micro * config.gradient_accumulation_steps))
    zero, sequence = config.zero_optimization, config.sequence_parallel_size
    shards = max(1, zero.zero_hpz_partition_size) if zero.stage == 3 else 1
    shards = zero.mics_shard_size if zero.stage > 0 and zero.mics_shard_size > 0 else shards
    stage = config.tensor_parallel.size * math.lcm(sequence, config.expert_parallel.size)
    return config.pipeline.size * math.lcm(stage, shards)
