"""One small problem for the Lightning and MMEngine tests. Any number of ranks sees the same 12 samples in a step."""

import os

import torch
import torch.distributed as dist
from torch import nn

from shardwise.checkpoint.finding import open_checkpoint

BATCH, BATCHES = 12, 5
SHARD_ALL = {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 300}
OPTIMIZERS = {
    "sgd": {"type": "SGD", "lr": 0.02, "momentum": 0.9, "weight_decay": 0.01},
    "adamw": {"type": "AdamW", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.1},
}


def samples(count=BATCH * BATCHES):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(1))
    return [{"x": row, "y": row[:1] * row[1:2] + 1} for row in x]


def micro_batch():
    return BATCH // (dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1)))


def assert_same(weights, expected, atol=1e-5):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=atol)


def error_of_update(weights, expected, start):
    """Relative to how far training moved the weights, so that a wrong factor anywhere gives about 0.5 or more."""
    flat = [torch.cat([state[name].flatten().float() for name in start]) for state in (weights, expected, start)]
    return float((flat[0] - flat[1]).norm() / (flat[1] - flat[2]).norm())


def exported(folder):
    return {name: stored.read() for name, stored in open_checkpoint(folder).weights.items()}


def finds_the_circle(weights):
    """Whether the examples' network has learnt its task."""
    net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))
    nn.ModuleDict({"net": net}).load_state_dict(weights)
    points = torch.randn(1000, 2, generator=torch.Generator().manual_seed(1))
    return (net(points).argmax(dim=1) == (points.norm(dim=1) > 1)).float().mean() > 0.9
