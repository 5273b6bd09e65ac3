"""The update: optimizers on shards, fused kernels, and learning-rate schedules."""

from shardwise.optim.standalone import CPUAdagrad, CPUAdam, CPULion, map_optimizer

__all__ = ["CPUAdagrad", "CPUAdam", "CPULion", "map_optimizer"]
