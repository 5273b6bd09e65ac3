"""What `initialize` takes and returns, and access to whole values."""

import argparse
import base64
import gc
import json
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from twin import (
    Mlp,
    Twin,
    adamw,
    at_every_stage,
    config_for,
    engine_for,
    gathered_units,
    inputs,
    plain_loss,
    seeded,
    sgd,
    train_step,
)

import shardwise
from shardwise.zero import GatheredParameters


def _arguments_and_returns(path):
    config = {"train_batch_size": 12, "gradient_accumulation_steps": 2, "optimizer": {"type": "adam"}}
    model = Mlp()
    model.config, model.answer = "the model's", 42
    engine, optimizer, loader, scheduler = shardwise.initialize(
        model=model, config=config, training_data=range(12), collate_fn=tuple
    )
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert (engine.optimizer, engine.training_dataloader, scheduler) == (optimizer, loader, None)
    assert (engine.module, engine.config, engine.answer) == (model, config, 42)
    assert (optimizer.overflow, optimizer.cur_scale, engine.get_global_grad_norm()) == (False, 1, None)
    assert (
        engine.train_batch_size(),
        engine.train_micro_batch_size_per_gpu(),
        engine.gradient_accumulation_steps(),
    ) == (12, 3, 2)
    assert (engine.gradient_clipping(), engine.zero_optimization_stage(), engine.get_lr()) == (1, 0, [1e-3])
    assert (engine.fp16_enabled(), engine.bfloat16_enabled()) == (False, False)
    assert (engine.global_rank, engine.local_rank, engine.device) == (
        dist.get_rank(),
        dist.get_rank(),
        torch.device("cpu"),
    )
    assert type(engine.basic_optimizer) is torch.optim.AdamW
    assert optimizer.param_groups[0]["weight_decay"] == 0
    assert engine.to("cpu").eval() is engine

    if dist.get_rank() == 0:
        path.write_text(json.dumps(config))
    dist.barrier()
    encoded = base64.urlsafe_b64encode(path.read_bytes()).decode()
    for source in (
        {"config": path},
        {"config_params": encoded},
        {"args": argparse.Namespace(deepspeed_config=str(path))},
    ):
        assert shardwise.initialize(model=Mlp(), **source)[0].train_batch_size() == 12

    _, optimizer, _, scheduler = shardwise.initialize(
        None, Mlp(), sgd, lr_scheduler=lambda inner: torch.optim.lr_scheduler.StepLR(inner, 1), config=config
    )
    assert type(scheduler.optimizer) is torch.optim.SGD
    return [[index for batch in loader for index in batch] for _epoch in range(2)]


def test_deepspeeds_arguments_and_returns(tmp_path):
    first, second = run_ranks(2, _arguments_and_returns, tmp_path / "config.json")
    assert sorted(first[0] + second[0]) == sorted(first[1] + second[1]) == list(range(12))
    assert first[0] != first[1]


def _refusals():
    config, model = config_for(2, optimizer={"type": "AdamW"}), Mlp()
    for message, arguments in {
        "needs model=": {"model": None},
        "needs one config: pass": {"config": None},
        "as config and as args.deepspeed_config": {"args": argparse.Namespace(deepspeed_config="other.json")},
        "mpu has no get_sequence_parallel_world_size": {"mpu": object()},
        "groups must be of consecutive ranks, 2 in each": {
            "mpu": argparse.Namespace(get_model_parallel_world_size=lambda: 2)
        },
        "data_parallel_size 2 x sequence_parallel_size 2 is not": {"mesh_param": (2, 2)},
        "not parameters of the model": {"optimizer": sgd(Mlp().parameters())},
        "LBFGS": {"optimizer": torch.optim.LBFGS(model.parameters())},
        "mics_shard_size 3 does not divide": {"config": config_for(3, zero={"mics_shard_size": 3})},
    }.items():
        with pytest.raises(shardwise.ConfigError, match=message):
            shardwise.initialize(**{"model": model, "config": config, **arguments})

    engine, *_ = shardwise.initialize(model=model, config=config)
    with pytest.raises(shardwise.UsageError, match=r"one element, not shape \[4, 1\]"):
        engine.backward(engine(inputs(0, 0)))
    with pytest.raises(shardwise.ConfigError, match="shares parameters"):
        shardwise.initialize(model=model.last, config=config)
    model.last.double()
    with pytest.raises(shardwise.UsageError, match=r"last\.weight is sharded as .*float32"):
        engine.step()
    with pytest.raises(shardwise.UsageError, match="neither the config nor initialize gave an optimizer"):
        shardwise.initialize(model=Mlp(), config=config_for(3))[0].step()


def test_misuse_is_named():
    run_ranks(2, _refusals)


def _second_life(stage):
    twin, model = Twin(seeded(Mlp)), seeded(Mlp)
    first = engine_for(model, config_for(stage))
    train_step(first, plain_loss, 0)
    twin.step(plain_loss, [0])
    first.destroy()
    assert not first.optimizer.state
    torch.testing.assert_close(model(inputs(0, 0)), twin.model(inputs(0, 0)))
    second, twin = engine_for(model, config_for(3 - stage), adamw), Twin(twin.model, adamw)
    train_step(second, plain_loss, 1)
    twin.step(plain_loss, [1])
    twin.assert_matches(second)
    with pytest.raises(shardwise.UsageError, match="use the new engine"):
        first(inputs(0, 0))


def test_a_model_outlives_its_engine_and_can_be_given_to_another():
    at_every_stage(_second_life)


def _gathered(stage):
    model = seeded(Mlp)
    twin = Twin(model)
    engine = engine_for(model, config_for(stage, bf16={"enabled": True, "auto_cast": True}))
    with GatheredParameters(model.parameters()):
        torch.testing.assert_close(model.last.weight, twin.model.last.weight.bfloat16())
        if stage == 3:
            with pytest.raises(shardwise.UsageError, match="inside GatheredParameters"):
                engine.step()
    with GatheredParameters([model.first.weight, None], modifier_rank=1):
        model.first.weight.data[2:] = dist.get_rank()
    twin.model.first.weight.data[2:] = 1
    twin.assert_matches(engine, atol=0)  # what was not edited has kept its fp32 masters
    assert gathered_units(engine) == []


def test_gathered_parameters_can_be_read_and_edited():
    at_every_stage(_gathered)


def _gathered_in_any_order(stage):
    models = [seeded(Mlp), seeded(Mlp, seed=1)]
    twins = [Twin(model) for model in models]
    engines = [engine_for(model, config_for(stage)) for model in models]
    parameters = [parameter for model in models for parameter in model.parameters()]
    with GatheredParameters(parameters[:: 1 if dist.get_rank() == 0 else -1], modifier_rank=0):
        for parameter in parameters if dist.get_rank() == 0 else ():
            parameter.data.mul_(2)
    for twin, engine in zip(twins, engines, strict=True):
        for parameter in twin.model.parameters():
            parameter.data.mul_(2)
        twin.assert_matches(engine, atol=0)


def test_ranks_may_list_gathered_parameters_in_different_orders():
    at_every_stage(_gathered_in_any_order)


def _edits(stage, make_optimizer):
    model = seeded(Mlp)
    engine = engine_for(model, config_for(stage, bf16={"enabled": True, "auto_cast": True}), make_optimizer)
    model.load_state_dict({"first.bias": torch.full((13,), 5.0)}, strict=False)
    model.blocks[0][0].bias.data.fill_(6)
    model.blocks[1][0].bias.data = torch.full((13,), 7.0).bfloat16()
    train_step(engine, plain_loss, 0)
    state = shardwise.full_state_dict(model)
    for name, value in (("first.bias", 5.0), ("blocks.0.0.bias", 6.0), ("blocks.1.0.bias", 7.0)):
        torch.testing.assert_close(state[name], torch.full((13,), value), atol=0.5, rtol=0)


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_edits_of_half_weights_survive_the_next_update(make_optimizer):
    at_every_stage(_edits, make_optimizer)


def _whole_values(stage):
    twin, engine = Twin(seeded(Mlp), adamw), engine_for(seeded(Mlp), config_for(stage), adamw)
    ours, theirs = engine.module.blocks[0][0].weight, twin.model.blocks[0][0].weight
    new = seeded(torch.rand, 13, 13)
    assert shardwise.safe_get_full_grad(ours) is None
    train_step(engine, plain_loss, 0)
    twin.step(plain_loss, [0])
    torch.testing.assert_close(shardwise.safe_get_full_fp32_param(ours), theirs.data)
    torch.testing.assert_close(
        shardwise.safe_get_full_optimizer_state(ours, "exp_avg"), twin.optimizer.state[theirs]["exp_avg"]
    )

    shardwise.safe_set_full_fp32_param(ours, new)
    shardwise.safe_set_full_optimizer_state(ours, new, "exp_avg_sq")
    engine.backward(plain_loss(engine, dist.get_rank(), 1))
    shardwise.safe_set_full_grad(ours, -new)
    engine.step()
    theirs.data.copy_(new)
    twin.optimizer.state[theirs]["exp_avg_sq"].copy_(new)
    sum(plain_loss(twin.model, rank, 1) / 3 for rank in range(3)).backward()
    theirs.grad = -new
    twin.update()
    twin.assert_matches(engine)
    with pytest.raises(shardwise.UsageError, match=r"has shape \[13, 13\], but the value has shape \[169\]"):
        shardwise.safe_set_full_fp32_param(ours, new.flatten())
    consolidated = engine._zero3_consolidated_16bit_state_dict()
    assert (consolidated is None) == (dist.get_rank() != 0)


def test_whole_weights_gradients_and_optimizer_state_can_be_read_and_written():
    at_every_stage(_whole_values, world_size=3)


def _swapping_in_an_average(stage, folder):
    twin, model, average = Twin(seeded(Mlp)), seeded(Mlp), seeded(Mlp, seed=1)
    engine, backups = engine_for(model, config_for(stage)), []
    for tensor, other in zip(model.parameters(), average.parameters(), strict=True):
        backups.append(tensor.data)
        tensor.data = other.data
    torch.testing.assert_close(engine(inputs(0, 0)), average(inputs(0, 0)))
    Twin(average).assert_matches(engine, atol=0)
    if stage < 3:
        with pytest.raises(shardwise.ShardwiseError, match="assigned another tensor"):
            engine.save_checkpoint(folder)
    for tensor, backup in zip(model.parameters(), backups, strict=True):
        tensor.data = backup
    train_step(engine, plain_loss, 0)
    twin.step(plain_loss, [0])
    twin.assert_matches(engine)


def test_weights_can_be_swapped_out_and_back_through_data(tmp_path):
    at_every_stage(_swapping_in_an_average, tmp_path)


def _compiled_from_outside():
    twin, model = Twin(seeded(Mlp)), seeded(Mlp)
    engine = engine_for(model, config_for(3))
    model.blocks[0].compile(backend="eager")
    train_step(engine, lambda _, *place: plain_loss(torch.compile(engine, backend="eager"), *place), 0)
    twin.step(plain_loss, [0])
    twin.assert_matches(engine)


def test_torch_compile_around_a_sharded_model():
    run_ranks(2, _compiled_from_outside)


def _freed(stage):
    engine = engine_for(Mlp(), config_for(stage), adamw)
    train_step(engine, plain_loss, 0)
    masters = weakref.ref(engine._sharded.buffers[0].weights)
    del engine
    gc.collect()
    assert masters() is None


def test_a_deleted_engine_frees_its_memory():
    at_every_stage(_freed)
