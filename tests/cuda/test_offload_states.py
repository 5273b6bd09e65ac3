"""`offload_states` frees the device, and training goes on as if nothing had moved."""

import gc
import logging

import pytest
import torch
import torch.distributed as dist
from gpus import on_gpus
from twin import STAGES, Mlp, Twin, adamw, config_for, engine_for, inputs, seeded, train_step

import shardwise
from shardwise.integrations.alias.accelerator import get_accelerator
from shardwise.integrations.alias.conveniences import get_state_devices
from shardwise.integrations.alias.ds_tensor import Partition
from shardwise.optim.plain import Lamb
from shardwise.sharding.parameter import sharded_parameter

pytestmark = pytest.mark.gpu

BF16 = {"bf16": {"enabled": True, "auto_cast": True}}
BETWEEN_ROLLOUTS = ["optim_states", "contiguous_grad_buffer", "hp_params", "lp_grads"]


def _loss(model, rank, batch):
    return (model(inputs(rank, batch).to(getattr(model, "device", "cpu"))).float() - 1).square().mean()


def _in_use():
    return get_accelerator().memory_allocated(device_index=torch.cuda.current_device())


def _state(engine):
    moments = [shardwise.safe_get_full_optimizer_state(p, "exp_avg").cpu() for p in engine.parameters()]
    return [shardwise.full_state_dict(engine.module), moments]


def _frees_the_device(stage):
    gc.collect()
    before = _in_use()
    engine = engine_for(seeded(Mlp), config_for(stage, 2, **BF16), adamw)
    for batch in range(3):  # half a window's gradients are there too
        train_step(engine, _loss, batch)
    whole = _in_use() - before
    engine.optimizer.offload_states(BETWEEN_ROLLOUTS, pin_memory=False)
    weights = _in_use() - before
    with torch.no_grad():
        _loss(engine, 0, 0)
    assert get_state_devices(engine, "optim_states") == {torch.device("cpu")}, "forward needs none of that"
    engine.offload_states()
    assert get_state_devices(engine, "lp_params") == get_state_devices(engine, "hp_params") == {torch.device("cpu")}
    nothing = _in_use() - before
    engine.reload_states()
    return whole, weights, nothing, _in_use() - before


def _each_stage(function):
    return [function(stage) for stage in STAGES]


def test_the_memory_is_free_until_it_is_reloaded():
    for stage, (whole, weights, nothing, again) in enumerate(on_gpus(2, _each_stage, _frees_the_device)[0]):
        print(f"stage {stage}: {whole} bytes, {weights} without the optimizer's, {nothing} without weights, {again}")
        assert weights < 0.4 * whole and again == pytest.approx(whole, rel=0.05)
        assert nothing <= 2048  # scalars, each of which a real allocator rounds up


def _changes_nothing(stage):
    host = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}
    for make_optimizer, settings in [(adamw, BF16), (Lamb, {}) if stage % 2 else (adamw, {"zero": host, **BF16})]:
        ours, theirs = (engine_for(seeded(Mlp), config_for(stage, 2, **settings), make_optimizer) for _ in range(2))
        for batch in range(4):
            ours.offload_states()  # nothing reloads but the calls themselves
            loss = _loss(ours, dist.get_rank(), batch)
            if batch % 2:
                ours.offload_states()
            ours.backward(loss)
            ours.offload_states(None if batch < 2 else BETWEEN_ROLLOUTS)
            ours.step()
            train_step(theirs, _loss, batch)
        ours.offload_states()
        torch.testing.assert_close(_state(ours), _state(theirs), rtol=0, atol=0)


def test_calls_reload_what_they_need_and_the_results_are_the_same_to_the_bit():
    on_gpus(2, _each_stage, _changes_nothing)


def _reads_and_edits(stage):
    twin, engine = Twin(seeded(Mlp), adamw), engine_for(seeded(Mlp), config_for(stage), adamw)
    train_step(engine, _loss, 0), twin.step(_loss, [0])
    weight, warnings = engine.module.first.weight, []
    handler = logging.Handler()
    handler.emit = warnings.append
    logging.getLogger("shardwise").addHandler(handler)
    view = weight.data[0] if stage < 3 else None
    engine.offload_states()
    assert len(warnings) == (stage < 3), "a view keeps its buffer on the device"
    torch.testing.assert_close(engine.module.last.weight.detach().cpu(), twin.model.last.weight, rtol=0, atol=1e-5)
    for model, optimizer in ((engine.module, engine.optimizer), (twin.model, twin.optimizer)):
        optimizer.state[model.last.weight]["exp_avg"].mul_(3)
        model.last.bias.data.add_(1)
    train_step(engine, _loss, 1), twin.step(_loss, [1])
    twin.assert_matches(engine)
    assert view is None or torch.equal(view, weight[0])
    if stage == 3:  # as ms-swift offloads a model
        for device in ("cpu", engine.device):
            for partition in (Partition.of(sharded_parameter(tensor)) for tensor in engine.parameters()):
                partition.data = partition.data.to(device, non_blocking=True)
            assert get_state_devices(engine, "lp_params") == {torch.device(device)}
        twin.assert_matches(engine)
    engine.offload_states()
    engine = engine_for(engine.module, config_for(3 - stage))
    twin = Twin(twin.model)
    train_step(engine, _loss, 2), twin.step(_loss, [2])
    twin.assert_matches(engine)


def test_what_is_offloaded_can_be_read_and_edited_and_views_stay_valid():
    on_gpus(2, _each_stage, _reads_and_edits)
