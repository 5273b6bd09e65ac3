"""The update: optimizers on shards, fused kernels, and learning-rate schedules."""
