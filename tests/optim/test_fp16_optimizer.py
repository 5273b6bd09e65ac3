"""`FP16Optimizer` in plain and DDP loops."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from twin import Mlp, adamw, inputs, seeded

import shardwise


def _loss(model, rank, batch):
    return (model(inputs(rank, batch).half()).float() - 1).square().mean()


def _rmsprop(parameters):
    return torch.optim.RMSprop(parameters, eps=1e-3)


def _against_masters_by_hand(make_optimizer):
    model = seeded(Mlp).half()
    masters = copy.deepcopy(model).float()
    plain = make_optimizer(masters.parameters())
    optimizer = shardwise.FP16Optimizer(make_optimizer(model.parameters()), static_loss_scale=64)
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (plain, optimizer)]
    parallel = nn.parallel.DistributedDataParallel(model)
    for step in range(3):
        optimizer.zero_grad()
        for batch in (2 * step, 2 * step + 1):
            optimizer.backward(_loss(parallel, dist.get_rank(), batch), update_master_grads=False)
        optimizer.update_master_grads()
        for master, half in zip(masters.parameters(), model.parameters(), strict=True):
            master.grad = half.grad.float() / 64
        order = (2, float("inf"))[step % 2]
        expected = nn.utils.clip_grad_norm_(masters.parameters(), 0.1, order)
        assert optimizer.clip_master_grads(0.1, order) == pytest.approx(expected.item(), rel=1e-5)
        for each in (optimizer, plain, *schedulers):
            each.step()
    torch.testing.assert_close(optimizer.param_groups[0]["params"], list(masters.parameters()), atol=1e-6, rtol=0)
    for half, master in zip(model.parameters(), optimizer.param_groups[0]["params"], strict=True):
        assert torch.equal(half, master.half())
    return model.last.weight.tolist()


@pytest.mark.parametrize("make_optimizer", [adamw, _rmsprop])
def test_a_ddp_loop_equals_masters_kept_by_hand(make_optimizer):
    first, second = run_ranks(2, _against_masters_by_hand, make_optimizer)
    assert first == second


def _dynamic(**options):
    model = seeded(Mlp).half()
    arguments = {"init_scale": 16, "scale_window": 2, **options}
    return model, shardwise.FP16Optimizer(
        adamw(model.parameters()), dynamic_loss_scale=True, dynamic_loss_args=arguments
    )


def _play(model, optimizer, events):
    scales = []
    for event in events:
        before = model.last.weight.clone()
        optimizer.backward(_loss(model, 0, 0) * (float("inf") if event == "X" else 1))
        assert optimizer.overflow == (optimizer.clip_master_grads(1.0) == -1) == (event == "X")
        optimizer.step()
        assert torch.equal(model.last.weight, before) == (event == "X")
        scales.append(optimizer.loss_scale)
    return scales


def test_overflow_skips_the_step_and_moves_the_scale_until_the_minimum():
    assert _play(*_dynamic(), "...XX.") == [16, 16, 32, 16, 8, 8]
    assert _play(*_dynamic(delayed_shift=2), "XX") == [16, 8]
    with pytest.raises(shardwise.NonFiniteGradientsError, match="minimum loss scale, 8"):
        _play(*_dynamic(min_scale=8), "XX")
    with pytest.raises(shardwise.ConfigError, match="takes init_scale"):
        _dynamic(window=3)


def _one_rank_overflows_early():
    model, optimizer = _dynamic()
    parallel = nn.parallel.DistributedDataParallel(model)
    for batch in range(4):
        with contextlib.nullcontext() if batch % 2 else parallel.no_sync():
            loudness = float("inf") if batch == dist.get_rank() == 0 else 1
            optimizer.backward(_loss(parallel, dist.get_rank(), batch) * loudness)
        if batch % 2:
            optimizer.step()
    return optimizer.loss_scale, model.last.weight.tolist()


def test_replicas_agree_after_an_overflow_under_no_sync():
    first, second = run_ranks(2, _one_rank_overflows_early)
    assert first == second
    assert first[0] == 8


def test_the_scale_falls_once_a_window_when_step_is_left_out():
    model, optimizer = _dynamic()
    scales = []
    for clear in (optimizer.zero_grad, model.zero_grad, lambda: model.zero_grad(set_to_none=False), optimizer.step):
        for batch in range(2):
            optimizer.backward(_loss(model, 0, batch) * float("inf"))
        scales.append(optimizer.loss_scale)
        clear()
    assert scales == [8, 4, 2, 1]


def test_masters_have_their_parameters_attributes_and_hooks_fire_once():
    model, calls = seeded(Mlp).half(), []
    model.first.weight.lr_scale = 0.1
    inner = adamw(model.parameters())
    optimizer = shardwise.FP16Optimizer(inner)
    for each in (inner, optimizer):
        each.register_step_post_hook(lambda o, *_: calls.append(o.param_groups[0]["params"][0].lr_scale))
    _play(model, optimizer, "..")
    assert calls == [0.1] * 4


def test_a_state_dict_resumes_bit_for_bit(tmp_path):
    whole, resumed = _dynamic(), _dynamic()
    _play(*whole, ".X.")
    torch.save(whole[1].state_dict(), tmp_path / "state.pt")
    resumed[1].load_state_dict(torch.load(tmp_path / "state.pt"))
    assert _play(*resumed, "...") == _play(*whole, "...")
    torch.testing.assert_close(resumed[1].state_dict()["masters"], whole[1].state_dict()["masters"], rtol=0, atol=0)
