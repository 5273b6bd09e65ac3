"""Pipeline parallelism: each stage of ranks holds some of a model's layers."""
