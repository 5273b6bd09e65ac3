"""A script for Fabric's own DeepSpeed strategy, which starts its own ranks. It checks itself against plain PyTorch."""

import shardwise

shardwise.as_deepspeed()

# ruff: noqa: E402
import os
from fractions import Fraction

import lightning
import pytest
import torch
from lightning.fabric.strategies import DeepSpeedStrategy
from regression import SHARD_ALL, assert_same, error_of_update
from twin import Mlp, seeded

from shardwise.launch.loopback import listen_on_loopback

if "LOCAL_RANK" not in os.environ:  # torch's own store would listen on every address
    store = listen_on_loopback(0)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))

POINTS = torch.randn(6, 2, 2, 3, 5, generator=torch.Generator().manual_seed(1))  # by update, micro-batch and rank


def loss_of(model, points):
    return (model(points) - points[..., :1].sin()).square().mean()


def with_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)


def train_plainly(clip):
    model, optimizer, scheduler = with_optimizer(seeded(Mlp))
    for window in POINTS:
        loss_of(model, window.flatten(end_dim=2)).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > 1 or scheduler.last_epoch
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(strategy, *, save=None, resume=None, precision="32-true"):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy, precision=precision)
    fabric.launch()
    with fabric.init_module():
        model = seeded(Mlp)
    model, optimizer, scheduler = with_optimizer(model)
    model, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
    state = {"model": model, "optimizer": optimizer, "schedule": scheduler, "done": 0, "odd": Fraction(bool(save), 3)}
    if resume:
        with pytest.raises(shardwise.CheckpointError, match=r"weights_only=False to fabric\.load"):
            fabric.load(resume, state)
        fabric.load(resume, state, weights_only=False)
        assert state["done"] == 3 and state["odd"] == Fraction(1, 3)
    for window in POINTS[state["done"] :]:
        fabric.backward(loss_of(model, window[0, 0]))
        optimizer.zero_grad()  # as a GAN drops what the other network's loss left
        for points in window[:, fabric.global_rank]:
            fabric.backward(loss_of(model, points) / 2)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        state["done"] += 1
        if save and state["done"] == 3:
            fabric.save(save, state)
    return shardwise.full_state_dict(model.module)


def stage(number):
    return DeepSpeedStrategy(config={"gradient_clipping": 0, "zero_optimization": {"stage": number, **SHARD_ALL}})


expected, start = train_plainly(clip=torch.inf), seeded(Mlp).state_dict()
assert_same(train("deepspeed_stage_2"), train_plainly(clip=1))
assert_same(train(stage(3), save="saved"), expected)
assert_same(train(stage(1), resume="saved"), expected)
assert 1e-5 < error_of_update(train(stage(3), precision="bf16-true"), expected, start) < 0.05
os.write(1, b"all checks passed\n")
