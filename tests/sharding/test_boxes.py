"""A parameter that is cut into boxes still means the whole tensor."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from twin import Twin, at_every_stage, config_for, engine_for, inputs, seeded, sgd

import shardwise
from shardwise.distributed.dims import Dim
from shardwise.engine import initialize as initializing
from shardwise.sharding.boxes import Boxes, Division
from shardwise.sharding.tensors.box import own_box

# Uneven, and in two pieces each, as in a fused weight.
RANGES = ((range(2), range(3, 5)), (range(2, 3), range(5, 5)))


class Columns(nn.Module):
    """Its loss is a sum over columns, so each rank's backward needs no other rank's box."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(7, 5))
        self.other = nn.Parameter(torch.randn(3, 5))

    def forward(self, x):
        return sum(own_box(weight).sin().sum() for weight in (self.weight, self.other)) * x.mean()


class ByColumns:
    complete = staticmethod(lambda config, *_: config)

    def __init__(self, model, config, dims, mpu):
        holders, own = dims.holders(Dim.TENSOR, dims.stage(0)), dims.coordinate(Dim.TENSOR, dist.get_rank())
        self.divisions = {p: Division(Boxes(tuple(p.shape), 1, RANGES, holders, own)) for p in model.parameters()}

    def install(self, group, platform):
        pass


def _train_and_read(stage):
    initializing.TensorAxis = ByColumns
    model, rank = seeded(Columns), dist.get_rank()
    twin = Twin(model, sgd, clip=0.1)
    engine = engine_for(model, config_for(stage, gradient_clipping=0.1, tensor_parallel={"autotp_size": 2}))
    for step in range(2):
        engine.backward(engine(inputs(rank // 2, step)))
        for data_rank in range(2):
            (twin.model(inputs(data_rank, step)) / 2).backward()
        torch.testing.assert_close(model.weight.grad.full_tensor(), twin.model.weight.grad)
        engine.step()
        assert float(engine.get_global_grad_norm()) == pytest.approx(twin.update(), rel=1e-5)
    with torch.no_grad():
        for each in (model, twin.model):
            each.other.mul_(torch.arange(5.0))
    twin.assert_matches(engine)
    if rank == 1:
        torch.testing.assert_close(model.weight.detach().clone(), twin.model.weight.detach())
    dist.barrier()
    shardwise.load_full_state_dict(model, {name: value + 1 for name, value in twin.model.state_dict().items()})
    torch.testing.assert_close(shardwise.full_state_dict(model)["other"], twin.model.other.detach() + 1)


def test_uneven_boxes_train_and_read_as_the_whole_tensor():
    at_every_stage(_train_and_read, world_size=4)
