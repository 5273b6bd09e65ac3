"""The CUDA side, over NCCL, on up to two GPUs."""

import pytest
import torch
from gpus import on_gpus
from twin import STAGES, Mlp, Twin, adamw, config_for, engine_for, inputs, seeded, sgd, train_step

import shardwise
from shardwise.optim.plain import Lamb

pytestmark = pytest.mark.gpu


def _loss(model, rank, batch):
    x = inputs(rank, batch).to(next(model.parameters()).device)
    return (model(x, [0, 1, 2][: 3 - rank]).float() - 1).square().mean()


def _offloads(folder):
    host, disk = {"device": "cpu", "pin_memory": True, "buffer_size": 50}, {"device": "nvme", "nvme_path": str(folder)}
    return [
        {},
        {"offload_optimizer": host},
        {"offload_optimizer": {**host, "ratio": 0.5}},
        {"offload_optimizer": host, "offload_param": host},
        {"offload_optimizer": disk, "offload_param": disk},
    ]


def _against_the_cpu(stage, folder):
    for zero in _offloads(folder):
        for make_optimizer in (sgd, adamw, lambda parameters: Lamb(parameters, eps=1e-4)):
            twin = Twin(seeded(Mlp), make_optimizer, clip=0.5)
            engine = engine_for(seeded(Mlp), config_for(stage, 2, zero, gradient_clipping=0.5), make_optimizer)
            assert engine.device.type == "cuda"
            for batch in range(6):
                train_step(engine, _loss, batch)
                if batch % 2:
                    twin.step(_loss, [batch - 1, batch])
            twin.assert_matches(engine)


@pytest.mark.parametrize("stage", STAGES)
def test_fp32_matches_one_cpu_process_with_every_offload(stage, tmp_path):
    on_gpus(2, _against_the_cpu, stage, tmp_path)


def _half_precision(stage, block, folder):
    twin = Twin(seeded(Mlp), adamw)
    norms = [twin.step(_loss, [batch]) for batch in range(3)]
    settings = {"enabled": True, "auto_cast": True, **({"initial_scale_power": 8} if block == "fp16" else {})}
    for zero in _offloads(folder):
        engine = engine_for(seeded(Mlp), config_for(stage, 1, zero, **{block: settings}), adamw)
        for batch, norm in enumerate(norms):
            train_step(engine, _loss, batch)
            assert float(engine.get_global_grad_norm()) == pytest.approx(norm, rel=0.1)
        engine.backward(_loss(engine, 0, 0) * float("inf"))
        engine.step()
        assert engine.optimizer.overflow


@pytest.mark.parametrize("block", ["fp16", "bf16"])
@pytest.mark.parametrize("stage", [1, 3])
def test_half_precision_follows_fp32_and_notices_overflow(stage, block, tmp_path):
    on_gpus(2, _half_precision, stage, block, tmp_path)


def _host_syncs():
    engine = engine_for(seeded(Mlp), config_for(3, bf16={"enabled": True, "auto_cast": True}), adamw)
    train_step(engine, _loss, 0)
    loss = _loss(engine, 0, 1)
    torch.cuda.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="synchronizing") as syncs:
        engine.backward(loss)
        engine.step()
    return len(syncs)


def test_a_step_makes_the_host_wait_once():
    assert set(on_gpus(2, _host_syncs)) == {1}


def _own_loop(offload_policy):
    twin, model = Twin(seeded(Mlp)), seeded(Mlp)
    for module in (*model.blocks, model):
        shardwise.fully_shard(module, offload_policy=offload_policy)
    optimizer, rank = sgd(model.parameters()), torch.distributed.get_rank()
    for batch in range(3):
        (model(inputs(rank, batch).cuda(), [0, 1, 2][: 3 - rank]) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        twin.step(_loss, [batch])
    twin.assert_matches(model)


@pytest.mark.parametrize("offload", [False, True])
def test_fully_shard(offload):
    on_gpus(2, _own_loop, shardwise.CPUOffloadPolicy() if offload else None)
