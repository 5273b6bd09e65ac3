"""`fully_shard`: the engine's scheduler, for people who write their own loop."""
