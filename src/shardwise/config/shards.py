"""How many ranks a config cuts weights and optimizer state among."""

from shardwise.config.schema import Zero
from shardwise.errors import ConfigError


def shard_sizes(zero: Zero, ranks: int) -> tuple[int, int]:
    """The number of shards of the weights, and of the optimizer's shards within each of those."""
    state_shards = zero.mics_shard_size if zero.mics_shard_size > 0 else ranks
    if zero.stage == 0:
        return 1, 1
    if ranks % state_shards:
        raise ConfigError(f"mics_shard_size {state_shards} does not divide the {ranks} rank(s) of this job")
    if zero.stage < 3:
        return 1, state_shards
    weight_shards = zero.zero_hpz_partition_size if zero.zero_hpz_partition_size > 1 else state_shards
    if state_shards % weight_shards:
        raise ConfigError(
            f"zero_hpz_partition_size {weight_shards} does not divide the {state_shards} rank(s) that share the model"
        )
    return weight_shards, state_shards // weight_shards
