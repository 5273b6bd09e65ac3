"""Learning-rate schedules, alone and through the engine."""

import pytest
import torch
from torch import nn
from twin import Mlp, Twin, at_every_stage, config_for, plain_loss, seeded, train_step

import shardwise
from shardwise.config.schema import NamedWithParams
from shardwise.optim.from_config import build_scheduler


def scheduled(kind, params, rates=(1.0,)):
    optimizer = torch.optim.Adam([{"params": [nn.Parameter(torch.ones(1))], "lr": rate} for rate in rates])
    return optimizer.param_groups, build_scheduler(NamedWithParams(type=kind, params=params), optimizer)


WARMUP = {"warmup_max_lr": 1, "warmup_num_steps": 4}
CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": 1, "cycle_first_step_size": 2, "decay_step_size": 1, "decay_lr_rate": 1}
RANGE = {"lr_range_test_min_lr": 0.1, "lr_range_test_step_size": 2}


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("WarmupLR", WARMUP, [0, 0, 0.5, 0.7925, 1, 1, 1]),
        ("WarmupLR", {**WARMUP, "warmup_type": "linear"}, [0, 0, 0.25, 0.5, 0.75, 1, 1]),
        ("WarmupLR", {**WARMUP, "warmup_num_steps": 1}, [0, 0, 1, 1]),
        ("warmuplr", {**WARMUP, "warmup_num_steps": 0}, [0, 0, 1, 1]),
        ("WarmupDecayLR", {**WARMUP, "warmup_num_steps": 2, "total_num_steps": 6}, [0, 0, 1, 1, 0.75, 0.5, 0.25, 0, 0]),
        (
            "WarmupCosineLR",
            {"warmup_num_steps": 2, "total_num_steps": 6, "warmup_min_ratio": 0.1},
            [0, 0.1, 1, 0.8536, 0.5, 0.1465, 0.0001, 0.0001],
        ),
        ("OneCycle", CYCLE, [0.1, 0.55, 1, 0.55, 0.1, 0.05, 0.0333, 0.025]),
        (
            "OneCycle",
            {**CYCLE, "cycle_first_step_size": 4, "cycle_first_stair_count": 2},
            [0.1, 0.1, 0.55, 0.55, 1, 0.55],
        ),
        ("LRRangeTest", RANGE, [0.1, 0.15, 0.2, 0.25]),
        ("LRRangeTest", {**RANGE, "lr_range_test_staircase": True}, [0.1, 0.1, 0.2, 0.2]),
    ],
)
def test_the_rate_of_each_update(kind, params, expected):
    (group,), scheduler = scheduled(kind, params)
    for rate in expected:
        assert group["lr"] == scheduler.get_last_lr()[0] == pytest.approx(rate, abs=6e-5)
        scheduler.step()
    (fresh_group,), fresh = scheduled(kind, params)
    fresh.load_state_dict(scheduler.state_dict())
    assert fresh_group["lr"] == group["lr"]


def test_one_cycle_moves_momentum_against_the_rate():
    (group,), scheduler = scheduled("OneCycle", {**CYCLE, "decay_mom_rate": 0.01})
    for momentum in (0.8, 0.85, 0.8, 0.85, 0.9, 0.909):
        assert group["betas"] == pytest.approx((momentum, 0.99))
        scheduler.step()


def test_groups_warm_to_their_own_rates_and_a_scalar_that_flattens_them_is_reported(caplog):
    for params, expected in (({}, [1e-2, 1e-4]), ({"warmup_max_lr": [3, 4]}, [3, 4]), ({"warmup_max_lr": 5}, [5, 5])):
        assert not caplog.text
        groups, scheduler = scheduled("WarmupLR", {"warmup_num_steps": 2, **params}, rates=(1e-2, 1e-4))
        scheduler.step(5)
        assert [group["lr"] for group in groups] == expected
    assert "every parameter group the rate 5 in place of their own, [0.01, 0.0001]" in caplog.text


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        ("Warmup", {}, "not one of WarmupLR"),
        ("WarmupDecayLR", {}, "total_num_steps"),
        ("WarmupLR", {"warmup_steps": 3}, "warmup_steps"),
        ("WarmupLR", {"warmup_num_steps": 0.5}, "whole number"),
        ("WarmupLR", {"warmup_num_steps": "auto"}, "whole number"),
        ("WarmupLR", {"warmup_max_lr": [1, 2]}, "2 values, but the optimizer has 1"),
    ],
)
def test_a_bad_scheduler_is_named(kind, params, message):
    with pytest.raises(shardwise.ConfigError, match=message):
        scheduled(kind, params)


@pytest.mark.parametrize("kind", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])
def test_no_warmup_length_means_the_default(kind):
    total = {} if kind == "WarmupLR" else {"total_num_steps": 2000}
    with_none, without = (scheduled(kind, total | more)[1] for more in ({"warmup_num_steps": None}, {}))
    assert with_none.rates(500) == without.rates(500) != without.rates(1001)


def test_a_tensor_rate_is_changed_in_place_and_for_each_group_apart():
    rate = torch.tensor(1.0)
    optimizer = torch.optim.Adam([{"params": [nn.Parameter(torch.ones(1))]} for _ in range(2)], lr=rate)
    build_scheduler(NamedWithParams(type="WarmupLR", params={**WARMUP, "warmup_max_lr": [2, 3]}), optimizer).step(9)
    first, second = (group["lr"] for group in optimizer.param_groups)
    assert first is rate and (first.item(), second.item()) == (2, 3)


def _first_steps(stage):
    for scheduler, moves in (
        ({"type": "WarmupLR", "params": {**WARMUP, "warmup_type": "linear"}}, [0, 0, 0.25, 0.5, 0.75, 1]),
        ({"type": "WarmupLR", "params": {**WARMUP, "warmup_num_steps": 0, "warmup_min_lr": 0.5}}, [0.5, 0.5, 1]),
        ({"type": "StepLR", "params": {"step_size": 2, "gamma": 0.5}}, [1, 1, 0.5, 0.5, 0.25]),
    ):
        model = nn.Linear(1, 1, bias=False)
        config = config_for(stage, optimizer={"type": "SGD", "params": {"lr": 1}}, scheduler=scheduler)
        engine = shardwise.initialize(model=model, config=config)[0]
        for move in moves:
            before = model.weight.item()
            engine.backward(engine(torch.ones(1)).sum())
            engine.step()
            assert before - model.weight.item() == pytest.approx(move, abs=1e-6)


def test_the_first_update_uses_the_starting_rate():
    at_every_stage(_first_steps)


def _groups(stage):
    def build(_parameters, model):
        model.first.requires_grad_(False)
        groups = [([], 1, 0), (model.blocks.parameters(), 1e-2, 0.1), (model.first.parameters(), 3, 0)]
        groups.append((model.last.parameters(), 1e-4, 0))
        return torch.optim.AdamW([{"params": p, "lr": lr, "weight_decay": decay} for p, lr, decay in groups], eps=1e-4)

    def halving(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    twin, model = Twin(seeded(Mlp)), seeded(Mlp)
    twin.optimizer, own = build(None, twin.model), build(None, model)
    twin_scheduler, own_scheduler = halving(twin.optimizer), halving(own)
    config = config_for(stage, scheduler={"type": "WarmupLR"})
    engine, optimizer, _, scheduler = shardwise.initialize(
        model=model, optimizer=own, lr_scheduler=own_scheduler, config=config
    )
    assert scheduler is own_scheduler
    assert optimizer.param_groups is own.param_groups
    assert [len(group["params"]) for group in optimizer.param_groups] == [0, 12, 2, 2]
    for batch in range(3):
        train_step(engine, plain_loss, batch)
        twin.step(plain_loss, [batch])
        twin_scheduler.step()
    assert engine.get_lr() == twin_scheduler.get_last_lr()
    for each in (optimizer, twin.optimizer):
        each.param_groups[1]["lr"] = 0.05
    train_step(engine, plain_loss, 3)
    twin.step(plain_loss, [3])
    twin.assert_matches(engine)


def test_empty_and_frozen_groups_keep_their_place_and_rates_stay_live():
    at_every_stage(_groups)
