"""A model that can be cut into any boxes. tests/data/version2 is of this model, so changing it breaks that."""

import math
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from twin import adamw, config_for, engine_for

from shardwise.construction.specs import specs_for
from shardwise.sharding.boxes import Boxes, Division
from shardwise.sharding.tensors.box import own_box

SHAPES = {"matrix": (7, 5), "stack": (4, 3, 6), "vector": (9,)}

# For each parameter, a dimension and each box's ranges: uneven, fused, and empty.
CUTS = {
    "whole": {},
    "columns": {
        "matrix": (1, ((range(2), range(3, 5)), (range(2, 3),))),
        "stack": (0, ((range(1),), (range(1, 4),))),
    },
    "rows": {
        "matrix": (0, ((range(3),), (range(3, 7),))),
        "stack": (1, ((range(1), range(2, 3)), (range(1, 2),))),
        "vector": (0, ((range(9),), ())),
    },
    "quarters": {
        "matrix": (1, ((range(1),), (range(1, 2),), (range(2, 3),), (range(3, 5),))),
        "stack": (2, ((range(2),), (range(2, 4),), (range(4, 5),), (range(5, 6),))),
    },
}


class Separable(nn.Module):
    """Its loss is a sum over elements, so each rank's backward needs no other rank's box."""

    def __init__(self, seed=0):
        super().__init__()
        for name, shape in SHAPES.items():
            values = (torch.arange(math.prod(shape)) * 0.37 + seed).cos().view(shape)
            self.register_parameter(name, nn.Parameter(values))

    def forward(self, batch):
        return sum((own_box(weight).float() * (1 + batch / 4)).sin().sum() for weight in self.parameters())


def boxes_of(shape, dim, ranges):
    holders = tuple(tuple(range(box, dist.get_world_size(), len(ranges))) for box in range(len(ranges)))
    return Boxes(tuple(shape), dim, ranges, holders, dist.get_rank() % len(ranges))


def dividing(divisions):
    """Inside, `initialize` takes these in place of what the parallel axes decide."""
    return mock.patch("shardwise.engine.initialize.specs_for", lambda *given: specs_for(*given[:7], divisions))


def separable_engine(cut, stage, seed=0, make_optimizer=adamw, **settings):
    model = Separable(seed)
    named = dict(model.named_parameters())
    with dividing({named[name]: Division(boxes_of(SHAPES[name], *how)) for name, how in CUTS[cut].items()}):
        return engine_for(model, config_for(stage, 2, **settings), make_optimizer)


def train(engine, batches):
    for batch in batches:
        engine.backward(engine(batch))
        engine.step()
    return engine


def plain_run(batches, make_optimizer=adamw):
    """The weights after so many micro-batches, two to an update."""
    model = Separable()
    optimizer = make_optimizer(model.parameters())
    for batch in range(batches):
        (model(batch) / 2).backward()
        if batch % 2:
            optimizer.step()
            optimizer.zero_grad()
    return dict(model.state_dict())
