"""A model that splits itself as Megatron's do, and describes its groups by `mpu`."""

import types

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from twin import STAGES, Twin, config_for, engine_for, inputs, seeded

import shardwise
from shardwise.integrations.alias import random_streams
from shardwise.parallel import script_groups
from shardwise.sharding.parameter import sharded_parameter

CUTS = {"up.weight": (0, 2), "up.bias": (0, 2), "down.weight": (1, 1)}


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, group, in_backward):
        ctx.group = group if in_backward else None
        tensor = tensor.clone()
        if group and not in_backward:
            dist.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        if ctx.group:
            dist.all_reduce(gradient := gradient.clone(), group=ctx.group)
        return gradient, None, None


class Gated(nn.Module):
    def __init__(self, inner=6):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 2 * inner), nn.Linear(inner, 3, bias=False)
        self.register_buffer("slopes", torch.linspace(1, 2, inner), persistent=False)
        self.group = None

    def forward(self, x):
        gate, value = self.up(Sum.apply(self.first(x), self.group, True)).chunk(2, -1)
        return (Sum.apply(self.down(gate.tanh() * value * self.slopes), self.group, False) - 1).square().mean()


def _part(name, whole):
    if name not in CUTS:
        return whole
    dim, stride = CUTS[name]
    return torch.cat(whole.chunk(2 * stride, dim)[dist.get_rank() % 2 :: 2], dim)


def _split(group, marked=CUTS):
    """The second data rank starts from other values, which must not count."""
    whole, model = seeded(Gated, seed=dist.get_rank() // 2), Gated(3)
    model.load_state_dict({name: _part(name, value) for name, value in whole.state_dict().items()})
    model.group, model.slopes = group, whole.slopes.chunk(2)[dist.get_rank() % 2].clone()
    for name in marked:
        dim, stride = CUTS[name]
        vars(model.get_parameter(name)).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=stride)
    return model


def _mpu(group, **more):
    values = {"model_parallel_world_size": 2, "model_parallel_group": group, "data_parallel_world_size": 2}
    values |= {"model_parallel_rank": dist.get_rank() % 2, **more}
    return types.SimpleNamespace(**{f"get_{name}": lambda value=value: value for name, value in values.items()})


def _train(stage, group):
    model, twin, rank = _split(group), Twin(seeded(Gated), clip=0.3), dist.get_rank()
    engine = engine_for(model, config_for(stage, gradient_clipping=0.3), mpu=_mpu(group))
    assert engine.train_batch_size() == 8
    for step in range(3):
        engine.backward(engine(inputs(rank // 2, step)))
        for data_rank in range(2):
            (twin.model(inputs(data_rank, step)) / 2).backward()
        if step == 1:  # each box gets values of its own
            factors = torch.arange(12.0)
            model.up.bias.grad.mul_(_part("up.bias", factors))
            twin.model.up.bias.grad.mul_(factors)
        engine.step()
        assert float(engine.get_global_grad_norm()) == pytest.approx(twin.update(), rel=1e-5)
        if step == 0:
            for each in (model, twin.model):
                each.down.weight.register_hook(lambda gradient: gradient * torch.arange(3.0)[:, None])
            twin.model.up.weight.data.mul_(0.5)
            model.up.weight.data.copy_(_part("up.weight", twin.model.up.weight.data))
            with shardwise.zero.GatheredParameters(model.down.weight, modifier_rank=2):
                if rank >= 2:
                    model.down.weight.data.mul_(2)
            twin.model.down.weight.data.mul_(2)
    expected = {name: _part(name, value) for name, value in twin.model.state_dict().items()}
    torch.testing.assert_close(shardwise.full_state_dict(model), expected)
    boxes = sharded_parameter(model.up.weight).spec.division.boxes
    assert torch.equal(boxes.box_of(twin.model.up.weight), expected["up.weight"])
    with pytest.raises(shardwise.UsageError, match="would lack the other ranks' parts"):
        shardwise.full_state_dict(model, rank0_only=True)
    model.up.bias.data.add_(1 + rank // 2)
    with pytest.raises(shardwise.RankMismatchError, match=r"different values to up\.bias"):
        engine.backward(engine(inputs(rank // 2, 0)))


def _refusals(group):
    with shardwise.zero.Init():
        in_init = Gated(3)
    vars(in_init.down.weight).update(model_parallel=True, partition_dim=1)
    for message, model, options in (
        ("no parameter is marked", _split(group, ()), {}),
        (r"down\.weight differs within a model-parallel group", _split(group, ["up.weight", "up.bias"]), {}),
        ("mark its bias", _split(group, ["up.weight", "down.weight"]), {}),
        ("pipeline_model_parallel groups of 2", Gated(), {"mpu": _mpu(group, pipeline_model_parallel_world_size=2)}),
        ("consecutive ranks", Gated(), {"mpu": _mpu(script_groups.get_data_parallel_group())}),
        ("Adafactor needs whole tensors", _split(group), {"make_optimizer": torch.optim.Adafactor}),
        (r"outside zero\.Init", in_init, {}),
    ):
        with pytest.raises(shardwise.ConfigError, match=message):
            engine_for(model, config_for(1), **{"mpu": _mpu(group), **options})


def _unmarked_but_alike(stage, group):
    """Behind a layer of zeros, it has no gradient until the second step."""
    model, rank = _split(group), dist.get_rank()
    del model.slopes
    model.slopes = nn.Parameter(torch.ones(3))
    nn.init.zeros_(model.down.weight)
    engine = engine_for(model, config_for(stage), mpu=_mpu(group))
    engine.backward(engine(inputs(rank // 2, 0)))
    engine.step()
    with pytest.raises(shardwise.ConfigError, match="the gradient of slopes differs within a model-parallel group"):
        engine.backward(engine(inputs(rank // 2, 1)))


def _all():
    group = dist.new_subgroups(2)[0]
    for stage in STAGES:
        _train(stage, group)
        _unmarked_but_alike(stage, group)
    assert script_groups.get_data_parallel_rank() == dist.get_rank() // 2
    _refusals(group)
    shardwise.checkpointing.configure(_mpu(group))
    random_streams.model_parallel_cuda_manual_seed(1)
    with random_streams.get_cuda_rng_tracker().fork():
        return torch.rand(()).item()


def test_a_model_that_splits_itself_matches_one_process_at_every_stage():
    drawn = run_ranks(4, _all)
    assert drawn[0] == drawn[2] != drawn[1] == drawn[3]


def _resume_with_own_buffers(folder):
    group = dist.new_subgroups(2)[0]
    models = _split(group), _split(group), Gated()
    for model in models:
        model.register_buffer("count", torch.tensor(float(dist.get_rank() % 2 if model is models[0] else 5)))
    saving, alike = (engine_for(model, config_for(1), mpu=_mpu(group)) for model in models[:2])
    models[0].count.fill_(dist.get_rank() % 2)
    saving.save_checkpoint(folder)
    alike.load_checkpoint(folder)
    assert alike.module.count == dist.get_rank() % 2
    whole = engine_for(models[2], config_for(1))
    with pytest.raises(shardwise.CheckpointError, match="saved different buffers, and it is now split otherwise"):
        whole.load_checkpoint(folder)
    assert whole.module.count == 5
    assert whole.load_checkpoint(folder, load_module_strict=False)[0]


def test_buffers_of_one_part_are_not_taken_for_those_of_another_split(tmp_path):
    run_ranks(4, _resume_with_own_buffers, tmp_path)
