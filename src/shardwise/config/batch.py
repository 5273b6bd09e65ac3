"""The batch triangle: total = micro batch x accumulation x ranks, where a sequence group counts as one."""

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
    members = config.sequence_parallel_size
    size, rest = divmod(world_size, members)
    if rest:
        raise ConfigError(f"sequence_parallel_size {members} does not divide the {world_size} rank(s) of this job")
    if config.data_parallel_size not in (None, size):
        raise ConfigError(
            f"data_parallel_size {config.data_parallel_size} x sequence_parallel_size {members} "
            f"is not the {world_size} rank(s) of this job"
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
        ranks = "sequence group(s)" if config.sequence_parallel_size > 1 else "rank(s)"
        raise ConfigError(
            f"train_batch_size is {total}, but train_micro_batch_size_per_gpu {micro} "
            f"x gradient_accumulation_steps {accumulation} x {world_size} {ranks} is {product}"
        )
    return BatchSizes(product, micro, accumulation)


def smallest_world_size(config: Config) -> int:
    """If the config fits any number of ranks, it fits this one."""
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    members = config.sequence_parallel_size
    if config.data_parallel_size:
        return members * config.data_parallel_size
    if total and micro and config.gradient_accumulation_steps:
        return members * max(1, total // (micro * config.gradient_accumulation_steps))
    zero = config.zero_optimization
    if zero.stage > 0 and zero.mics_shard_size > 0:
        return math.lcm(members, zero.mics_shard_size)
    return math.lcm(members, max(1, zero.zero_hpz_partition_size) if zero.stage == 3 else 1)
