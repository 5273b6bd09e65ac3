"""A parameter that is cut into boxes still means the whole tensor."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from twin import Twin, at_every_stage, config_for, engine_for, inputs, seeded, sgd

import shardwise
from shardwise.distributed.dims import Dim
from shardwise.engine import initialize as initializing
from shardwise.sharding.boxes import Boxes, Division
from shardwise.sharding.tensors.box import own_box
from shardwise.state import partitions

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


def _start(stage, make_optimizer=sgd, build=lambda: seeded(Columns), zero=None, **options):
    initializing.TensorAxis = ByColumns
    model, twin = build(), Twin(seeded(Columns), make_optimizer, clip=0.1)
    config = config_for(stage, zero=zero, gradient_clipping=0.1, tensor_parallel={"autotp_size": 2})
    return model, engine_for(model, config, make_optimizer, **options), twin


def _backward(engine, twin, step, penalty=lambda model, rank: 0):
    rank = dist.get_rank()
    engine.backward(engine(inputs(rank // 2, step)) + penalty(engine.module, rank))
    for each in range(4):
        ((twin.model(inputs(each // 2, step)) + penalty(twin.model, each)) / 4).backward()
    torch.testing.assert_close(engine.module.weight.grad.full_tensor(), twin.model.weight.grad)


def _step(engine, twin):
    engine.step()
    assert float(engine.get_global_grad_norm()) == pytest.approx(twin.update(), rel=1e-5)


def _train_and_read(stage):
    (model, engine, twin), rank = _start(stage), dist.get_rank()
    for step in range(2):
        _backward(engine, twin, step)
        _step(engine, twin)
    with torch.no_grad():
        for each in (model, twin.model):
            each.other.mul_(torch.arange(5.0))
    twin.assert_matches(engine)
    if rank == 1:
        torch.testing.assert_close(model.weight.detach().clone(), twin.model.weight.detach())
    dist.barrier()
    shardwise.load_full_state_dict(model, {name: value + 1 for name, value in twin.model.state_dict().items()})
    torch.testing.assert_close(shardwise.full_state_dict(model)["other"], twin.model.other.detach() + 1)


def _whole_on_own_data(model, rank):
    return 0 if rank == 2 else (inputs(rank, 7) @ model.weight.T).square().sum()


def _gradients(stage):
    model, engine, twin = _start(stage)
    _backward(engine, twin, 0, _whole_on_own_data)
    _step(engine, twin)
    for each in (model, twin.model):
        each.weight.register_hook(lambda gradient: gradient * torch.arange(5.0))
    _backward(engine, twin, 1, _whole_on_own_data)
    for each in (model, twin.model):
        each.other.grad = torch.arange(15.0).view(3, 5)
    _step(engine, twin)
    twin.assert_matches(engine)
    with pytest.raises(shardwise.UsageError, match="cannot return the gradient of"):
        torch.autograd.grad(engine(inputs(0, 0)), model.other, allow_unused=True)
    _backward(engine, twin, 2)
    model.other.grad = torch.full((3, 5), float(dist.get_rank()))
    with pytest.raises(shardwise.RankMismatchError, match=r"different values to other\.grad"):
        engine.step()


def _gathered(stage):
    (model, engine, twin), rank = _start(stage), dist.get_rank()
    with shardwise.zero.GatheredParameters(model.parameters(), modifier_rank=3):
        assert model.weight.data.numpy().tolist() == twin.model.weight.tolist()
        if rank == 3:
            model.weight.data.mul_(torch.arange(5.0))
    twin.model.weight.data.mul_(torch.arange(5.0))
    with shardwise.zero.GatheredParameters(model.other):
        for each in (model, twin.model):
            each.other.data[1] = 2.0
        assert own_box(model.other)[1].unique().tolist() == [2]
        with shardwise.zero.GatheredParameters(model.other):
            torch.testing.assert_close(shardwise.safe_get_full_fp32_param(model.other), twin.model.other.data)
    if rank == 0:
        with shardwise.zero.GatheredParameters(model.other):
            assert model.other.tolist() == twin.model.other.tolist()
    dist.barrier()
    _backward(engine, twin, 0)
    _step(engine, twin)
    twin.assert_matches(engine)

    ours, theirs = engine.optimizer.state_dict(), twin.optimizer.state_dict()
    torch.testing.assert_close(ours["state"][0]["momentum_buffer"].clone(), theirs["state"][0]["momentum_buffer"])
    engine.optimizer.load_state_dict(theirs)
    part = partitions.safe_get_local_fp32_param(model.weight)
    dist.all_gather(parts := [torch.empty_like(part) for _ in range(4)], part)
    torch.testing.assert_close(torch.cat(parts[: 4 if stage else 2])[:35], twin.model.weight.data.flatten())
    partitions.safe_set_local_fp32_param(model.weight, part * 2)
    twin.model.weight.data.mul_(2)
    _backward(engine, twin, 1)
    _step(engine, twin)
    twin.assert_matches(engine)

    with shardwise.zero.GatheredParameters(model.other):
        model.other.data.add_(rank + 1)
    with pytest.raises(shardwise.RankMismatchError, match="different values to other"):
        engine.backward(engine(inputs(0, 0)))


def _in_zero_init():
    with shardwise.zero.Init():
        return seeded(Columns)


def _on_meta():
    with torch.device("meta"):
        return Columns()


def _other_starts_and_updates(stage, file):
    offload = {"offload_optimizer": {"device": "cpu"}} if stage else {}
    for start in (
        {"make_optimizer": lambda parameters: torch.optim.Adafactor(parameters, lr=0.1)},
        {"build": _in_zero_init, "zero": offload | ({"offload_param": {"device": "cpu"}} if stage == 3 else {})},
        {"build": _on_meta, "weights": file},
    ):
        _, engine, twin = _start(stage, **start)
        for step in range(2):
            _backward(engine, twin, step)
            _step(engine, twin)
        twin.assert_matches(engine)


def _all(stage, file):
    _train_and_read(stage)
    _gradients(stage)
    _gathered(stage)
    _other_starts_and_updates(stage, file)


def test_uneven_boxes_train_and_read_as_the_whole_tensor(tmp_path):
    save_file(seeded(Columns).state_dict(), tmp_path / "model.safetensors")
    at_every_stage(_all, tmp_path / "model.safetensors", world_size=4)
