"""The batch triangle: total = micro batch x accumulation x ranks."""

from dataclasses import dataclass

from shardwise.config.schema import Config
from shardwise.errors import ConfigError


@dataclass(frozen=True)
class BatchSizes:
    total: int
    micro: int
    accumulation: int


def solve_batch_sizes(config: Config, world_size: int) -> BatchSizes:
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
        raise ConfigError(
            f"train_batch_size is {total}, but train_micro_batch_size_per_gpu {micro} "
            f"x gradient_accumulation_steps {accumulation} x {world_size} rank(s) is {product}"
        )
    return BatchSizes(product, micro, accumulation)


def smallest_world_size(config: Config) -> int:
    """If the config fits any number of ranks, it fits this one."""
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    if total and micro and config.gradient_accumulation_steps:
        return max(1, total // (micro * config.gradient_accumulation_steps))
    zero = config.zero_optimization
    if zero.stage > 0 and zero.mics_shard_size > 0:
        return zero.mics_shard_size
    return max(1, zero.zero_hpz_partition_size) if zero.stage == 3 else 1
