"""The engine's and the optimizer's further calls of DeepSpeed, against one plain process."""

import math

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from twin import (
    STAGES,
    Mlp,
    Twin,
    adamw,
    config_for,
    engine_for,
    gathered_units,
    inputs,
    plain_loss,
    profiled_ranges,
    seeded,
    train_step,
)

import shardwise
from shardwise import ConfigError, RankMismatchError, UsageError
from shardwise.config.schema import NamedWithParams
from shardwise.optim.from_config import build_optimizer
from shardwise.state import partitions
from shardwise.state.access import safe_update_full_grad_vectorized

FP16 = {"fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 8, "hysteresis": 1}}


def _pair(stage, accumulation=1, make_optimizer=None, **settings):
    model, options = seeded(Mlp), [make_optimizer] * bool(make_optimizer)
    twin = Twin(model, *options)
    return engine_for(model, config_for(stage, accumulation, **settings), *options), twin


def _scale(stage):
    ours, theirs = (_pair(stage, 2, **FP16)[0] for _ in range(2))
    for batch in range(4):
        ours.scale(plain_loss(ours, dist.get_rank(), batch)).backward()
        ours.step()
        train_step(theirs, plain_loss, batch)
    assert ours.global_steps == 2 and not ours.skipped_steps
    torch.testing.assert_close(*(shardwise.full_state_dict(e.module) for e in (ours, theirs)), rtol=0, atol=1e-5)
    with pytest.raises(UsageError, match="scales the loss itself"):
        ours.backward(ours.scale(plain_loss(ours, 0, 0)))
    plain_loss(ours, 0, 0).backward()  # a scaled backward later does not excuse this one
    ours.step()
    ours.scale(plain_loss(ours, 0, 0)).backward()
    with pytest.raises(UsageError, match="need the loss scale"):
        ours.step()


def _batch_sizes(stage):
    engine, twin = _pair(stage)
    ranks, batch = dist.get_world_size(), 0
    for accumulation in (1, 3, 2):
        engine.set_train_batch_size(4 * ranks * accumulation)
        assert engine.gradient_accumulation_steps() == accumulation
        for batch in (batches := range(batch + 1, batch + 1 + accumulation)):  # noqa: B020
            train_step(engine, plain_loss, batch)
        twin.step(plain_loss, batches)
    twin.assert_matches(engine)
    assert (engine.global_steps, engine.global_samples, engine.tput_timer.global_step_count) == (3, 24 * ranks, 3)
    assert engine.tput_timer.avg_samples_per_sec() == 8 * ranks / engine.tput_timer.total_elapsed_time
    engine.tput_timer.update_epoch_count()
    assert (engine.tput_timer.epoch_count, engine.tput_timer.micro_step_count) == (1, 0)
    with pytest.raises(ConfigError, match="no multiple"):
        engine.set_train_batch_size(4 * ranks + 1)
    with pytest.raises(RankMismatchError, match="set_train_batch_size"):
        engine.set_train_batch_size(4 * ranks * (1 + dist.get_rank()))
    train_step(engine, plain_loss, 0)
    with pytest.raises(UsageError, match="a window that has begun"):
        engine.set_train_batch_size(4 * ranks)
    engine.set_train_micro_batch_size(5)
    assert engine.train_batch_size() == 10 * ranks and engine.get_mom() == [0.9]


def _coalescing(stage):
    engine, twin = _pair(stage)

    def three_backwards():
        with engine.coalesce_grad_reduction():
            for batch in range(3):
                engine.backward(plain_loss(engine, dist.get_rank(), batch) / 3)
            with pytest.raises(UsageError, match="step cannot be called"):
                engine.step()

    assert not [name for name in profiled_ranges(three_backwards) if name.startswith("reduce:")]
    engine.step()
    twin.step(plain_loss, range(3))
    assert any(name.startswith("reduce:") for name in profiled_ranges(lambda: train_step(engine, plain_loss, 3)))
    twin.step(plain_loss, [3])
    twin.assert_matches(engine)


def _overflow(stage):
    engine = _pair(stage, **FP16)[0]
    optimizer = engine.optimizer
    for factor in (1, math.inf):
        engine.backward(plain_loss(engine, 0, 0) * (factor if dist.get_rank() == 1 else 1))
        assert optimizer.check_overflow() == optimizer.overflow == (factor != 1)
        engine.step()
        assert engine.was_step_applied() == (factor == 1)
    assert optimizer.dynamic_loss_scale and optimizer.loss_scaler.cur_scale == optimizer.loss_scaler.loss_scale == 128
    optimizer.loss_scaler.cur_scale = 4
    assert optimizer.cur_scale == 4
    state = engine._consolidated_16bit_state_dict()
    assert (state is None) if dist.get_rank() else state["first.weight"].shape == (13, 5)


def _offloading_on_a_cpu(stage):
    engine, twin = _pair(stage, 2, zero={"stage3_max_reuse_distance": 1e9})
    for batch in range(4):
        loss = plain_loss(engine, dist.get_rank(), batch)
        assert bool(gathered_units(engine)) == (stage == 3) or not batch  # the first pass learns the order
        engine.empty_partition_cache()
        assert not gathered_units(engine)
        engine.backward(loss)
        engine.optimizer.offload_states()
        engine.reload_states()
        engine.step()
    twin.step(plain_loss, (0, 1)), twin.step(plain_loss, (2, 3))
    twin.assert_matches(engine)
    with pytest.raises(UsageError, match="the states are optim_states"):
        engine.offload_states(["moments"])
    with pytest.raises(UsageError, match="not to 'nvme'"):
        engine.offload_states(device="nvme")


def _partitions(stage, zero=None):
    """Scripts join them with all_gather, and each rank may write its own values."""
    engine, twin = _pair(stage, make_optimizer=adamw, zero=zero)
    ranks = dist.get_world_size() if stage else 1
    train_step(engine, plain_loss, 0), twin.step(plain_loss, [0])
    engine.backward(plain_loss(engine, dist.get_rank(), 1))
    for rank in range(dist.get_world_size()):
        (plain_loss(twin.model, rank, 1) / dist.get_world_size()).backward()
    for ours, theirs in zip(engine.parameters(), twin.model.parameters(), strict=True):
        kinds = {"fp32_param": theirs.data, "grad": theirs.grad}
        for kind, whole in (kinds | {"optimizer_state": twin.optimizer.state[theirs]["exp_avg"]}).items():
            key = ["exp_avg"] * (kind == "optimizer_state")
            local = getattr(partitions, f"safe_get_local_{kind}")(ours, *key)
            padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks)).view(ranks, -1)
            torch.testing.assert_close(local, padded[dist.get_rank() % ranks], rtol=0, atol=1e-5)
            getattr(partitions, f"safe_set_local_{kind}")(ours, local * (0.5 + dist.get_rank() % ranks / 4), *key)
            whole.copy_((padded * (0.5 + torch.arange(ranks)[:, None] / 4)).flatten()[: whole.numel()].view_as(whole))
        theirs.grad.mul_(theirs.dim())
    safe_update_full_grad_vectorized(list(engine.parameters()), lambda gradient, tensor: gradient * tensor.dim())
    engine.step(), twin.update()
    twin.assert_matches(engine, atol=3e-5)
    with pytest.raises(UsageError, match=r"a partition of last.bias has 1 elements, not 2"):
        partitions.safe_set_local_fp32_param(ours, torch.ones(2))


def _all_calls():
    for stage in STAGES:
        for check in (_scale, _batch_sizes, _coalescing, _overflow, _offloading_on_a_cpu, _partitions):
            check(stage)


def test_each_call_at_every_stage():
    run_ranks(2, _all_calls)


def test_partitions_keep_the_order_of_the_ranks_under_hpz():
    run_ranks(4, _partitions, 3, {"zero_hpz_partition_size": 2})


def _muon_in_fp16():
    muon = {"type": "Muon", "params": {"lr": 0.01, "eps": 1e-4}}
    for operation, clip in (("mean", 0), ("sum", 0), ("mean", 1.0), ("sum", 1.0)):
        model = seeded(Mlp)
        twin = Twin(model, clip=clip)
        twin.optimizer = build_optimizer(NamedWithParams(**muon), list(twin.model.parameters()), twin.model)
        config = config_for(2, optimizer=muon, gradient_allreduce_op=operation, gradient_clipping=clip, **FP16)
        engine = shardwise.initialize(model=model, config=config)[0]
        factor = dist.get_world_size() if operation == "sum" else 1
        for batch in range(5):
            # Both take the same gradients, since Muon magnifies their rounding.
            engine.backward((engine(inputs(dist.get_rank(), batch)).float() - 1).square().mean())
            for ours, theirs in zip(model.parameters(), twin.model.parameters(), strict=True):
                theirs.grad = shardwise.safe_get_full_grad(ours)
            if not batch:
                mean = sum(plain_loss(twin.model, rank, 0) for rank in range(2)) / 2
                (exact,) = torch.autograd.grad(mean * factor, twin.model.last.weight)
                torch.testing.assert_close(twin.model.last.weight.grad, exact, rtol=0.01, atol=0.01)
            engine.step(), twin.update()
        twin.assert_matches(engine)
        yield shardwise.full_state_dict(model)["blocks.0.0.weight"]


def _muon():
    return list(_muon_in_fp16())


def test_muon_in_fp16_differs_between_sum_and_mean_only_where_clipping_tells_them_apart():
    mean, total, clipped_mean, clipped_total = run_ranks(2, _muon)[0]
    torch.testing.assert_close(mean, total, rtol=0, atol=1e-3)
    assert not torch.equal(clipped_mean, clipped_total)
