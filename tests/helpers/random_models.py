"""Seeded models, routes and layouts, each trained beside the twin."""

import random

import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from twin import adamw, assert_trains_like_twin, config_for, inputs, seeded, sgd


def routed(route_of):
    return lambda model, rank, batch: model(inputs(rank, batch), route_of(rank, batch)).square().mean()


class RandomModel(nn.Module):
    def __init__(self, choose):
        super().__init__()
        width = choose.randint(2, 9)
        self.first = nn.Linear(5, width)
        self.blocks = nn.ModuleList()
        for _ in range(choose.randint(1, 5)):
            inner = choose.randint(1, 12)
            self.blocks.append(
                nn.Sequential(nn.Linear(width, inner), nn.Tanh(), nn.Linear(inner, width), nn.Linear(width, width))
            )
        if choose.random() < 0.4:
            self.blocks[-1][3].weight = self.blocks[0][3].weight
        for tensor in self.blocks.parameters():
            tensor.requires_grad = choose.random() < 0.8

    def forward(self, x, route):
        x = self.first(x)
        for number, way in route:
            block = self.blocks[number % len(self.blocks)]
            if way == "read":
                x = x + x @ block[3].weight
            else:
                x = x + (block(x) if way == "call" else checkpoint(block, x, use_reentrant=way == "reentrant"))
            x = x.tanh()
        return x


def random_case(seed):
    choose, ranks = random.Random(seed), dist.get_world_size()
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    shards = choose.choice(divisors)
    zero = {
        "mics_shard_size": choose.choice([-1, shards]),
        "zero_hpz_partition_size": choose.choice([size for size in divisors if shards % size == 0]),
        "reduce_bucket_size": choose.choice([1, 100, 1e9]),
        "stage3_param_persistence_threshold": choose.choice([0, 0, 12]),
        "stage3_prefetch_bucket_size": choose.choice([0, 1, 1e9]),
        "stage3_max_reuse_distance": choose.choice([0, 300, 1e9]),
        "stage3_max_live_parameters": choose.choice([0, 300, 1e9]),
    }
    config = config_for(
        choose.choice([0, 1, 2, 3, 3, 3]), choose.randint(1, 3), zero, gradient_clipping=choose.choice([0, 0.2])
    )

    def route(rank, batch):
        pick = random.Random(f"{seed} {rank} {batch}")
        ways = ["call", "call", "read", "reentrant", "recomputed"]
        return [(pick.randrange(5), pick.choice(ways)) for _ in range(pick.randint(0, 5))]

    try:
        assert_trains_like_twin(
            seeded(RandomModel, choose, seed=seed), config, routed(route), choose.choice([sgd, adamw])
        )
    except Exception as error:
        raise AssertionError(f"seed {seed}: {config}") from error
