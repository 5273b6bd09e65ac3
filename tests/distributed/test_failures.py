"""Calls that cannot be reconciled, lost ranks and exceptions: an error that names the cause, never a hang."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from twin import (
    Mlp,
    Twin,
    at_every_stage,
    config_for,
    engine_for,
    gathered_units,
    inputs,
    plain_loss,
    seeded,
    train_step,
)

import shardwise
from shardwise.distributed import stalls
from shardwise.distributed.pool import BufferPool


def _different_calls(stage):
    engine = engine_for(seeded(Mlp), config_for(stage))
    with pytest.raises(shardwise.RankMismatchError, match="rank 0: in full_state_dict; ranks 1, 2: in step"):
        shardwise.full_state_dict(engine.module) if dist.get_rank() == 0 else train_step(engine, plain_loss, 0)


def test_a_call_made_by_one_rank_alone_raises_on_all():
    at_every_stage(_different_calls, world_size=3)


def _different_starts():
    rank = dist.get_rank()
    for model, config, message in (
        (Mlp(), config_for(1 + rank), r"config, at zero_optimization\.stage \(rank 0: is 1; rank 1: is 2\)"),
        (
            Mlp(depth=2 + rank),
            config_for(2),
            r"model, at blocks\.2\.0\.weight \(rank 0: is absent; rank 1: is \[13, 13\]",
        ),
    ):
        with pytest.raises(shardwise.RankMismatchError, match=message):
            engine_for(model, config)
    engine = engine_for(Mlp(), config_for(2))
    engine.optimizer.param_groups[0]["lr"] = 1 + rank
    with pytest.raises(
        shardwise.RankMismatchError, match=r"learning rates \(rank 0: has \[1\.0\]; rank 1: has \[2\.0\]"
    ):
        train_step(engine, plain_loss, 0)


def test_different_configs_models_or_rates_are_named():
    run_ranks(2, _different_starts)


def _loses_last_rank(stage, fate, timeout):
    model = seeded(Mlp)
    engine = engine_for(model, config_for(stage, shardwise={"timeout_seconds": timeout}))
    if dist.get_rank() == dist.get_world_size() - 1:
        model.blocks[1].register_forward_hook(
            lambda *_: os.kill(os.getpid(), signal.SIGKILL) if fate == "dies" else time.sleep(600)
        )
    with pytest.raises(shardwise.RankLostError) as caught:
        train_step(engine, plain_loss, 0)
    return str(caught.value)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_killed_rank_is_noticed_without_waiting_for_the_timeout(stage):
    message, _ = run_ranks(2, _loses_last_rank, stage, "dies", 1800, may_die=[1], timeout=30)
    assert "lost its connection to rank 1" in message


@pytest.mark.parametrize("stage", [1, 3])
def test_a_stalled_rank_is_named_at_the_timeout(stage):
    messages = run_ranks(3, _loses_last_rank, stage, "stalls", 3, may_die=[2])[:2]
    assert all("rank 2 did not answer" in message and "within 3 s" in message for message in messages)
    assert all("Missing: rank 2, at" in message and "time.sleep(600)" in message for message in messages)


def _loading_data_slowly(logged):
    deadline = time.monotonic() + 60
    while not logged.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(2.5)  # long enough for a second report, if there were one


def _slow_rank(logged):
    engine, reports = engine_for(seeded(Mlp), config_for(2, shardwise={"stall_report_seconds": 1})), []
    train_step(engine, plain_loss, 0)
    stalls.logger.warning = lambda *args: (reports.append(args[0] % args[1:]), logged.touch())
    loss = plain_loss(engine, dist.get_rank(), 1)
    if dist.get_rank() == 0:
        _loading_data_slowly(logged)
    engine.backward(loss)
    engine.step()
    return [report for report in reports if "_loading_data_slowly" in report]


def test_a_long_wait_is_reported_once_with_the_missing_rank_s_stack(tmp_path):
    missing, (report,), other = run_ranks(3, _slow_rank, tmp_path / "logged")
    assert missing == other == [] and "Missing: rank 0, at" in report


def _explode(*_):
    raise ZeroDivisionError


def _recovery(stage):
    model, rank = seeded(Mlp), dist.get_rank()
    twin, engine = Twin(model), engine_for(model, config_for(stage, 2))

    def fail_in_forward():
        with model.blocks[1 + rank][0].register_forward_hook(_explode):
            engine(inputs(0, 0))

    def fail_in_backward(backward):
        train_step(engine, plain_loss, 50)
        with model.blocks[rank].register_forward_hook(lambda _, __, output: output.register_hook(_explode) and None):
            loss = plain_loss(engine, rank, 51)
        backward(loss)

    failures = [
        fail_in_forward,
        lambda: fail_in_backward(engine.backward),
        lambda: fail_in_backward(torch.Tensor.backward),
    ]
    for step, fail in enumerate([*failures, failures[-1]]):
        with pytest.raises(ZeroDivisionError):
            fail()
        for batch in (2 * step, 2 * step + 1):
            loss = plain_loss(model, rank, batch)
            loss.backward() if step == 3 else engine.backward(loss)
            engine.step()
        twin.step(plain_loss, [2 * step, 2 * step + 1])
        assert gathered_units(engine) == []
        twin.assert_matches(engine)


def test_the_engine_is_usable_after_an_exception_on_all_ranks():
    at_every_stage(_recovery)


def _backward_fails_on_one_rank(stage):
    model = seeded(Mlp)
    engine = engine_for(model, config_for(stage))
    if dist.get_rank() == 1:
        with model.first.bias.register_hook(_explode), pytest.raises(ZeroDivisionError):
            engine.backward(plain_loss(engine, 1, 0))
    with pytest.raises(shardwise.RankMismatchError, match="dropped on some ranks only"):
        train_step(engine, plain_loss, 0)


def test_half_a_backward_never_reaches_the_weights():
    at_every_stage(_backward_fails_on_one_rank)


def _no_memory_for_a_gather():
    engine = engine_for(seeded(Mlp), config_for(3))

    def take(*_):
        raise MemoryError

    if dist.get_rank() == 1:
        BufferPool.take = take
    with pytest.raises((shardwise.RankLostError, MemoryError)[dist.get_rank()]):
        engine(inputs(0, 0))
    dist.barrier()  # rank 1 lives on, so it is not its exit that ended the wait
    with pytest.raises(shardwise.RankLostError, match=("rank 1", "after MemoryError")[dist.get_rank()]):
        engine.step()


def test_a_rank_that_fails_while_the_others_count_on_it_ends_their_wait():
    run_ranks(2, _no_memory_for_a_gather)


class Stalling(torch.optim.Adafactor):
    stalls = False

    def step(self):
        time.sleep(4 * self.stalls)
        return super().step()


def _stall_in_a_whole_update():
    engine = engine_for(seeded(Mlp), config_for(3, shardwise={"timeout_seconds": 2}), Stalling)
    engine.basic_optimizer.stalls = dist.get_rank() == 1
    with pytest.raises(
        shardwise.RankLostError, match=("rank 1 did not answer rank 0 within 2 s", "rank 0")[dist.get_rank()]
    ):
        train_step(engine, plain_loss, 0)


def test_the_timeout_covers_an_optimizer_that_needs_whole_tensors():
    run_ranks(2, _stall_in_a_whole_update)
